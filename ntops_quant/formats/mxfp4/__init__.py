"""MXFP4: E2M1 codes, with an E8M0 scale for each 32."""
