import struct
from contextlib import suppress
from itertools import pairwise

import pytest
from hypothesis import given
from hypothesis import strategies as st

from runtimehook.frontends.nri.codec import MAX_BODY, MAX_FRAME, Channel, Decoder, Kind, Message, ProtocolError, encode

bodies = st.binary(max_size=40) | st.sampled_from([4085, 4086, 4087, 9000]).map(bytes)
messages = st.builds(
    lambda side, stream, body: Message(side[0], stream, side[1], body),
    st.sampled_from([(Channel.PLUGIN, Kind.REQUEST), (Channel.RUNTIME, Kind.RESPONSE)]),
    st.integers(1, 2**32 - 1),
    bodies,
)


def frame(channel, payload):
    return struct.pack(">II", channel, len(payload)) + payload


def buffered(decoder):
    return len(decoder._frames) + sum(map(len, decoder._streams.values()))


def pieces(data, cuts):
    return [data[a:b] for a, b in pairwise([0, *sorted(cut % (len(data) + 1) for cut in cuts), len(data)])]


@given(st.lists(messages, max_size=6), st.lists(st.integers(0, 50_000)))
def test_any_split_of_the_stream_gives_the_same_messages(sent, cuts):
    decoder = Decoder()
    assert [m for piece in pieces(b"".join(map(encode, sent)), cuts) for m in decoder.feed(piece)] == sent
    assert buffered(decoder) == 0


@given(messages)
def test_byte_by_byte_and_with_trailing_data(message):
    decoder, data = Decoder(), encode(message)
    assert [m for byte in data + data[:9] for m in decoder.feed(bytes([byte]))] == [message]


@given(bodies, bodies, st.lists(st.integers(0, 9000), max_size=8), st.randoms(use_true_random=False))
def test_channels_interleave_in_frames_of_any_size_and_unknown_ones_are_dropped(first, second, cuts, random):
    sent = [Message(Channel.PLUGIN, 1, Kind.REQUEST, first), Message(Channel.RUNTIME, 3, Kind.RESPONSE, second)]
    queues = [[frame(7, b"\xff" * 20), frame(0, b"")]]
    for m in sent:
        stream = struct.pack(">IIBB", len(m.body), m.stream, m.kind, 0) + m.body
        queues.append([frame(m.channel, piece) for piece in pieces(stream, cuts)])
    data = b""
    while any(queues):
        data += random.choice([queue for queue in queues if queue]).pop(0)
    assert set(Decoder().feed(data)) == set(sent)


@given(st.lists(st.binary(max_size=64) | st.binary(max_size=64).map(lambda junk: frame(1, junk))))
def test_garbage_is_refused_or_held_in_no_more_than_its_own_size(chunks):
    decoder = Decoder()
    with suppress(ProtocolError):
        for chunk in chunks:
            decoder.feed(chunk)
    assert buffered(decoder) <= sum(map(len, chunks))


@pytest.mark.parametrize(
    "start",
    [
        struct.pack(">II", 1, MAX_FRAME + 1),
        frame(1, struct.pack(">IIBB", MAX_BODY + 1, 1, 1, 0)),
        frame(1, struct.pack(">IIBB", 0, 1, 3, 0)),
        frame(2, struct.pack(">IIBB", 0, 1, 1, 0)),
    ],
    ids=["frame", "body", "stream data", "wrong way"],
)
def test_an_oversized_or_impossible_message_is_refused_at_its_header(start):
    with pytest.raises(ProtocolError):
        Decoder().feed(start)


def test_a_large_message_is_a_first_frame_of_4096_bytes_and_one_more():
    data = encode(Message(Channel.PLUGIN, 1, Kind.RESPONSE, bytes(100_000)))
    assert (struct.unpack_from(">II", data), struct.unpack_from(">II", data, 4104)) == ((1, 4096), (1, 95_914))
