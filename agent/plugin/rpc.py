"""Binds the services of the `.proto` files to gRPC on unix sockets."""

from collections.abc import Callable
from pathlib import Path
from typing import Any
from urllib.parse import quote

import grpc
from google.protobuf.descriptor import ServiceDescriptor
from google.protobuf.message_factory import GetMessageClass

CHANNEL_OPTIONS = (
    # The default authority is the socket's path, which is no host name.
    ("grpc.default_authority", "localhost"),
    # In the shared pool, a new channel inherits the reconnect delay of an earlier one that failed.
    ("grpc.use_local_subchannel_pool", 1),
)


def address(socket: Path) -> str:
    return f"unix:{quote(str(socket))}"


def caller(channel: grpc.Channel | grpc.aio.Channel, service: ServiceDescriptor, name: str) -> Any:
    """The function that calls a method of `service` over `channel`."""
    method = service.methods_by_name[name]
    bind = channel.unary_stream if method.server_streaming else channel.unary_unary
    request, response = GetMessageClass(method.input_type), GetMessageClass(method.output_type)
    return bind(f"/{service.full_name}/{name}", request.SerializeToString, response.FromString)


def handler(service: ServiceDescriptor, **functions: Callable[..., Any]) -> grpc.GenericRpcHandler:
    """Serves each method of `service` with the function given under its name."""
    handlers: dict[str, grpc.RpcMethodHandler[Any, Any]] = {}
    for method in service.methods:
        streams = method.server_streaming
        bind = grpc.unary_stream_rpc_method_handler if streams else grpc.unary_unary_rpc_method_handler
        request, response = GetMessageClass(method.input_type), GetMessageClass(method.output_type)
        handlers[method.name] = bind(functions[method.name], request.FromString, response.SerializeToString)
    return grpc.method_handlers_generic_handler(service.full_name, handlers)
