"""`sppcls cache`: listing or clearing the image, proposal and feature caches."""

from sppcls.config.schema import CacheDir, ConfigGroup
from sppcls.data.packed import list_caches, remove_cache
from sppcls.runtime.console import escape_line, print_text

_NO_DESCRIPTION = {"short_side": "?", "source": "(about.json is missing or corrupt)"}


class Config(ConfigGroup):
    cache_dir: CacheDir
    clear: bool


def run(config: Config) -> None:
    """Print the size and source of each cache in `config.cache_dir`, and remove it if `config.clear`."""
    total_bytes = 0
    for directory, kind, byte_count, description in list_caches(config.cache_dir):
        description = description or _NO_DESCRIPTION
        source = escape_line(description["source"])
        print_text(f"{byte_count / 1e6:>10,.0f} MB  {kind:<9} {description['short_side']:>4} px  {source}")
        total_bytes += byte_count
        if config.clear:
            remove_cache(directory)
    print_text(
        f"{total_bytes / 1e6:>10,.0f} MB  {'removed from' if config.clear else 'in'} {config.cache_dir / 'stores'}"
    )
