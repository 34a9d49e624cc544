"""Passes gRPC calls to the runtime as raw bytes, with their metadata, deadline, cancellation and status."""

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


def _metadata(context: Context) -> Any:
    # Our own channel adds a user-agent.
    return tuple(item for item in context.invocation_metadata() or () if item[0] != "user-agent")


async def _pass_headers(call: grpc.aio.Call, context: Context) -> None:
    if headers := await call.initial_metadata():
        await context.send_initial_metadata(tuple(headers))


async def _fail(error: grpc.aio.AioRpcError, context: Context) -> NoReturn:
    await context.abort(error.code(), error.details() or "", tuple(error.trailing_metadata() or ()))
    raise AssertionError("abort returned")


def unary(channel: grpc.aio.Channel, method: str, hook: Hook | None = None) -> "grpc.RpcMethodHandler[bytes, bytes]":
    upstream: grpc.aio.UnaryUnaryMultiCallable[bytes, bytes] = channel.unary_unary(method)

    async def handle(request: bytes, context: Context) -> bytes:
        async def forward(data: bytes) -> bytes:
            # Cancelling this task cancels the call that it awaits.
            call = upstream(data, timeout=context.time_remaining(), metadata=_metadata(context))
            try:
                reply = await call
            except grpc.aio.AioRpcError:
                await _pass_headers(call, context)
                raise
            await _pass_headers(call, context)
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
        try:
            await _pass_headers(call, context)
            async for reply in call:
                await context.write(reply)
            context.set_trailing_metadata(tuple(await call.trailing_metadata()))
        except grpc.aio.AioRpcError as error:
            await _fail(error, context)
        finally:
            sending.cancel()
            call.cancel()

    return grpc.stream_stream_rpc_method_handler(handle)


async def _send(requests: AsyncIterator[bytes], call: "grpc.aio.StreamStreamCall[bytes, bytes]") -> None:
    # The runtime may answer before it has read everything. Its status then reaches the client from the reading side.
    with suppress(grpc.aio.AioRpcError, asyncio.InvalidStateError, grpc.aio.InternalError):
        async for request in requests:
            await call.write(request)
        await call.done_writing()
