"""`tunebook new`."""

import re
import shlex
import shutil
from pathlib import Path

from tunebook.cli.finding import RECIPES_FOLDER, find_recipe
from tunebook.core.errors import InputError


def copy_recipe(arguments: list[str]) -> None:
    if len(arguments) != 2:
        raise InputError("usage: tunebook new <recipe> <folder>")
    source, folder = find_recipe(arguments[0]), Path(arguments[1])
    if folder.exists() and (folder.is_file() or any(folder.iterdir())):
        raise InputError(f"{folder} exists and is not an empty folder")
    shutil.copytree(source, folder, ignore=shutil.ignore_patterns("__pycache__", "runs"), dirs_exist_ok=True)
    if (readme := folder / "README.md").is_file():
        readme.write_text(_for_copy(readme.read_text(encoding="utf-8"), source, folder.absolute()), encoding="utf-8")
    print(f"Copied {source.name}. Run its demo with:\n  bash {shlex.quote(str(folder / 'run.sh'))}")


def _for_copy(readme: str, source: Path, folder: Path) -> str:
    """Its commands run the copy, and its links to the manual still lead there, or name the page."""
    script, manual = shlex.quote(str(folder / "run.sh")), RECIPES_FOLDER.parent / "docs"
    for old in (f"recipes/{source.name}/run.sh", shlex.quote(str(source / "run.sh"))):
        readme = readme.replace(f"bash {old}", f"bash {script}")
    readme = readme.replace(f'tunebook.train("{source.name}"', f"tunebook.train({str(folder)!r}")
    readme = re.sub(r'(tunebook\.load\("[^"]*")[^()]*\)', lambda call: f"{call[1]}, recipe={str(folder)!r})", readme)

    def link(found: re.Match[str]) -> str:
        if (manual / found[2]).is_file():
            return f"[{found[1]}](<{manual / found[2]}{found[3]}>)"
        return f"{found[1]} (tunebook's docs/{found[2]})"

    return re.sub(r"\[([^]]*)]\(\.\./\.\./docs/([^)#]*)([^)]*)\)", link, readme)
