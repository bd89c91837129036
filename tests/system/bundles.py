"""The bundles that docs/guides/deploy.md makes, and later releases derived from them."""

import functools
import hashlib
import re
import subprocess
import zipfile

from tests.system.guest import ENVIRONMENT, ROOT, run


def documented_steps(page=ROOT / "docs/guides/deploy.md"):
    walk = page.read_text().partition("## From nothing to alerts")[2].partition("\n## ")[0]
    names = ["bundle", "collector", "agent beside it", "agent", "look", "alerts"]
    return dict(zip(names, re.findall(r"(?s)```sh\n(.*?)```", walk), strict=True))


@functools.cache
def archives():
    subprocess.run(["sh", "-ec", documented_steps()["bundle"]], cwd=ROOT, env=ENVIRONMENT, check=True, timeout=900)
    return {role: ROOT / f"dist/fleetview-{role}.tar" for role in ("agent", "collector")}


def unpacked(role, folder):
    folder.mkdir(parents=True)
    run("tar", "-xf", archives()[role], "-C", folder, "--strip-components=1")
    return folder


def altered(role, folder, file, addition):
    """A bundle in whose fleetview that file ends with `addition`."""
    (wheel,) = unpacked(role, folder).glob("wheels/fleetview-*.whl")
    old_hash = hashlib.sha256(wheel.read_bytes()).hexdigest()
    with zipfile.ZipFile(wheel) as archive:
        contents = {name: archive.read(name) for name in archive.namelist()}
    contents[file] += f"\n{addition}\n".encode()
    with zipfile.ZipFile(wheel, "w") as archive:
        for name, content in contents.items():
            archive.writestr(name, content)
    pins = folder / "requirements.txt"
    pins.write_text(pins.read_text().replace(old_hash, hashlib.sha256(wheel.read_bytes()).hexdigest()))
    return folder


def with_version(role, folder, version):
    return altered(role, folder, "fleetview_core/__init__.py", f"__version__ = {version!r}")
