"""Makes `python -m flower_dsgdam` equivalent to `dsgdam`."""

from flower_dsgdam.cli.app import main

if __name__ == "__main__":
    main()
