cache_dir: null  # directory of the image, proposal and feature caches; unset: $SPPCLS_CACHE_DIR, or else the user's cache directory
