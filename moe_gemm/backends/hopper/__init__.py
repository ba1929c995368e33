"""The back end for H100 and H200: one persistent WGMMA kernel with pluggable loads and epilogues."""
