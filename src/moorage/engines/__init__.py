"""All that Moorage knows about engines: one `protocol`, a folder for each engine, and a `registry` of them.

The modules beside those hold what the engines have in common.
"""
