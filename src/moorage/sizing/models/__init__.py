"""From a model's config.json, and its checkpoint's headers, to its shape. Pure: `hub` does the reading."""
