# One entry for each VM: the `listen` address under [metrics] in its config, or else the one at the top.
- targets:
    - 127.0.0.1:9477
