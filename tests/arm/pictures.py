"""Prints a digest of the tiles that each image file in a folder gives, under some bundles."""

import hashlib
import json
import sys
from pathlib import Path

from kvrelay.core.prompt_settings import PromptSettings
from kvrelay.core.request import Detail, Image
from kvrelay.prompt.images.tilings import cut_image


def digests(folder, *prompt_folders):
    found = {}
    for path in sorted(Path(folder).iterdir()):
        digest = hashlib.sha256()
        for prompt in prompt_folders:
            settings = PromptSettings.read(Path(prompt)).images
            digest.update(cut_image(settings, Image(path.read_bytes(), Detail.HIGH), path.name)[1])
        found[path.name] = digest.hexdigest()[:16]
    return found


if __name__ == "__main__":
    print(json.dumps(digests(*sys.argv[1:])))
