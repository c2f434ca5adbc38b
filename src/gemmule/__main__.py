"""The program's entry."""

import signal


def main() -> None:
    if signal.getsignal(signal.SIGINT) is signal.default_int_handler:  # a background job ignores it
        signal.signal(signal.SIGINT, signal.SIG_DFL)  # while it imports, there is nothing to tidy up
    import gemmule.cli

    gemmule.cli.main()


if __name__ == "__main__":
    main()
