"""torchrun for a job on one host, with torchrun's arguments. Port 0 is a free one.

torchrun's store would listen on every interface. But it shares a server that its process already
has on that port, so one is opened first.
"""

from torch.distributed import run as torchrun

from distopt.comm.loopback import LOOPBACK, keep_on_loopback, serve_store


def main() -> None:
    arguments = torchrun.parse_args(None)
    endpoint = arguments.rdzv_endpoint
    try:
        server = serve_store(int(endpoint.rpartition(":")[2] or arguments.master_port))
    except RuntimeError as error:
        raise SystemExit(str(error)) from None
    arguments.master_port = server.port
    if endpoint:
        arguments.rdzv_endpoint = f"{LOOPBACK}:{server.port}"
    # The ranks inherit this, so it also holds for a script that opens its own group.
    keep_on_loopback()
    torchrun.run(arguments)


if __name__ == "__main__":
    main()
