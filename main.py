"""DML Chat's entry point. It opens the window if there are no arguments, and otherwise runs a command."""

import sys


def main() -> int:
    if not (3, 11) <= sys.version_info[:2] <= (3, 14):
        sys.exit("DML Chat needs Python 3.11 to 3.14. Install one from python.org and start DML Chat with it.")
    from ui import startup  # after the check above, since an unsupported Python may fail to import the app

    # Only the front end in use is imported: a command starts without Qt, and a missing library gets an explanation.
    try:
        if len(sys.argv) > 1:
            from ui.cli import run_command

            return startup.finish(run_command(sys.argv[1:]))
        startup.require_display()
        startup.claim_taskbar_icon()
        from ui.desktop.app import run_window

        return startup.finish(run_window())
    except ImportError as error:
        startup.fail(startup.explain_import_error(error))


if __name__ == "__main__":
    sys.exit(main())
