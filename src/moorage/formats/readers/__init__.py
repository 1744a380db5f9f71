"""One reader for each tool. All of them fill in the form in `moorage.formats.form`."""
