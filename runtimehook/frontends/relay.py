"""Passes gRPC calls to the runtime as raw bytes, with their metadata, deadline, cancellation and status.

grpcio leaks a little memory for each operation that fails, or whose task is cancelled. So a call whose deadline has
passed is left to expire in gRPC's core, and nothing is sent to a client that has gone.
Upstream's report: https://github.com/grpc/grpc/issues/43360
"""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import suppress
from typing import Any, NoReturn

import grpc

from runtimehook.model.errors import Refused

Context = grpc.aio.ServicerContext[bytes, bytes]
Forward = Callable[[bytes], Awaitable[bytes]]
# Sees a unary call's request, and forwards it or an edited one, or raises Refused.
Hook = Callable[[bytes, Forward], Awaitable[bytes]]
_ABOUT_TO_EXPIRE = 0.1  # seconds


def _metadata(context: Context) -> Any:
    # Our own channel adds a user-agent.
    return tuple(item for item in context.invocation_metadata() or () if item[0] != "user-agent")


def _abandon(call: grpc.aio.Call) -> None:
    remaining = call.time_remaining()
    if remaining is None or remaining > _ABOUT_TO_EXPIRE:
        call.cancel()


async def _ended(call: grpc.aio.Call) -> None:
    done = asyncio.Event()
    call.add_done_callback(lambda _: done.set())
    try:
        await done.wait()
    finally:
        _abandon(call)


async def _pass_headers(call: grpc.aio.Call, context: Context) -> None:
    if headers := await call.initial_metadata():
        await context.send_initial_metadata(tuple(headers))


async def _fail(error: grpc.aio.AioRpcError, context: Context) -> NoReturn:
    if context.time_remaining() != 0:
        with suppress(grpc.aio.InternalError):  # the client has gone just now
            await context.abort(error.code(), error.details() or "", tuple(error.trailing_metadata() or ()))
    raise asyncio.CancelledError


def unary(channel: grpc.aio.Channel, method: str, hook: Hook | None = None) -> "grpc.RpcMethodHandler[bytes, bytes]":
    upstream: grpc.aio.UnaryUnaryMultiCallable[bytes, bytes] = channel.unary_unary(method)

    async def handle(request: bytes, context: Context) -> bytes:
        async def forward(data: bytes) -> bytes:
            call = upstream(data, timeout=context.time_remaining(), metadata=_metadata(context))
            await _ended(call)
            await _pass_headers(call, context)
            reply = await call
            if trailers := await call.trailing_metadata():
                context.set_trailing_metadata(tuple(trailers))
            return reply

        try:
            return await (hook(request, forward) if hook else forward(request))
        except grpc.aio.AioRpcError as error:
            await _fail(error, context)
        except Refused as refusal:
            await context.abort(grpc.StatusCode.FAILED_PRECONDITION, str(refusal))
            raise

    return grpc.unary_unary_rpc_method_handler(handle)


def streaming(channel: grpc.aio.Channel, method: str) -> "grpc.RpcMethodHandler[bytes, bytes]":
    """On the wire every kind of call is a pair of streams, so this serves a method that we have never heard of."""
    upstream: grpc.aio.StreamStreamMultiCallable[bytes, bytes] = channel.stream_stream(method)

    async def handle(requests: AsyncIterator[bytes], context: Context) -> None:
        call = upstream(timeout=context.time_remaining(), metadata=_metadata(context))
        sending = asyncio.create_task(_send(requests, call))
        receiving = asyncio.create_task(_receive(call, context))
        try:
            await asyncio.wait([receiving])
            if error := receiving.result():
                await _fail(error, context)
        finally:
            sending.cancel()
            _abandon(call)

    return grpc.stream_stream_rpc_method_handler(handle)


async def _send(requests: AsyncIterator[bytes], call: "grpc.aio.StreamStreamCall[bytes, bytes]") -> None:
    # The runtime may answer before it has read everything. Its status then reaches the client from the reading side.
    with suppress(grpc.aio.AioRpcError, asyncio.InvalidStateError, grpc.aio.InternalError):
        async for request in requests:
            await call.write(request)
        await call.done_writing()


async def _receive(call: "grpc.aio.StreamStreamCall[bytes, bytes]", context: Context) -> grpc.aio.AioRpcError | None:
    try:
        await _pass_headers(call, context)
        async for reply in call:
            await context.write(reply)
        context.set_trailing_metadata(tuple(await call.trailing_metadata()))
    except grpc.aio.AioRpcError as error:
        return error
    except (grpc.aio.InternalError, asyncio.InvalidStateError):
        raise asyncio.CancelledError from None  # the client has gone
    return None
