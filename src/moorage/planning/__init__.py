"""Rules, layouts, packing, fixes and the verifier. No I/O and no clock."""
