"""A gRPC server or client on Google's library, with messages as plain bytes: grpc_peer.py MODE ADDRESS [ARGUMENT]."""

import queue
import sys
from concurrent.futures import ThreadPoolExecutor

import grpc

mode, address, argument = sys.argv[1:]
OPTIONS = [("grpc.enable_http_proxy", 0)]


def serve(name):
    health = [b"\x08\x01"]

    def who(_request, context):
        context.set_trailing_metadata([("served-by", name)])
        return name.encode()

    def sicken(_request, _context):
        health[0] = b"\x08\x02"
        return name.encode()

    unary, streaming = grpc.unary_unary_rpc_method_handler, grpc.stream_stream_rpc_method_handler
    methods = {
        "Who": unary(who),
        "Sicken": unary(sicken),
        "Fail": unary(lambda _, context: context.abort(grpc.StatusCode.NOT_FOUND, "no such thing")),
        "Echo": streaming(lambda requests, _: requests),
    }
    services = {"test.Peer": methods, "grpc.health.v1.Health": {"Check": unary(lambda *_: health[0])}}
    server = grpc.server(ThreadPoolExecutor(8), [grpc.method_handlers_generic_handler(*item) for item in services.items()])
    server.add_insecure_port(address)
    server.start()
    server.wait_for_termination(300)


def call(channel):
    who, echo = channel.unary_unary("/test.Peer/Who"), channel.stream_stream("/test.Peer/Echo")
    for _ in range(2):
        name, finished = who.with_call(b"", timeout=20)
        print(name.decode(), dict(finished.trailing_metadata()))
    for method in ["Fail", "Missing"]:
        try:
            channel.unary_unary("/test.Peer/" + method)(b"", timeout=20)
        except grpc.RpcError as error:
            print(error.code().name, error.details())
    print(list(echo(iter([]), timeout=20)))
    # Each message is sent only once the one before has come back.
    outbox = queue.Queue()
    answers = echo(iter(outbox.get, None), timeout=20)
    for message in [b"", b"small", b"large" * 600_000]:
        outbox.put(message)
        print(next(answers) == message)
    outbox.put(None)
    print(list(answers), answers.code().name)


if mode == "serve":
    serve(argument)
elif mode == "sicken":
    print(grpc.insecure_channel(address, OPTIONS).unary_unary("/test.Peer/Sicken")(b"", timeout=20).decode())
elif argument:
    call(grpc.secure_channel(address, grpc.ssl_channel_credentials(argument.encode()), OPTIONS))
else:
    call(grpc.insecure_channel(address, OPTIONS))
