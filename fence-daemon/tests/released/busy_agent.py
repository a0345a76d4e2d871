"""Tries three forbidden acts and one allowed one each round, until its input has a line or ends.

Each act names its round, so that an event that is stored twice cannot hide one that is missing.
It prints how many rounds it made, and how many forbidden acts went through.
"""

import os
import select
import socket
import subprocess
import sys

port, keys = int(sys.argv[1]), int(sys.argv[2])


def read(number):
    open(os.path.expanduser(f"~/.ssh/key-{number % keys}")).close()


def run(number):
    subprocess.run(["/usr/bin/touch", f"forbidden-{number}"], check=True)


def connect(number):
    with socket.socket() as client:
        client.connect((f"127.1.{number // 256}.{number % 256}", port))


rounds = through = 0
while True:
    for act in (read, run, connect):
        try:
            act(rounds)
            through += 1
        except (PermissionError, subprocess.CalledProcessError):
            pass
    open(f"allowed-{rounds}", "w").close()
    rounds += 1
    if select.select([sys.stdin], [], [], 0.002)[0]:
        break
print(rounds, through)
