"""The command line."""

import sys


def main() -> None:
    if sys.platform != "win32":
        import resource

        # Python would cache bytecode that the limit has cut short, and fail on it from then on.
        if resource.getrlimit(resource.RLIMIT_FSIZE)[0] != resource.RLIM_INFINITY:
            sys.dont_write_bytecode = True
    from whyidle.cli import app

    app.main()
