"""Plan, place and serve many language models behind one OpenAI-compatible endpoint."""
