"""NVFP4: E2M1 codes, with an e4m3 scale for each 16 and an fp32 scale for many rows."""
