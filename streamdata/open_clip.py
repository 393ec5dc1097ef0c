"""`python -m streamdata.open_clip`: open_clip's training command, with its flags, on our loader."""

import sys

from streamdata.recipes.open_clip_command import main

if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
