#!/bin/sh
# Installs the agents into the current folder. The versions are here and in no other file, since
# `cargo xtask test` runs this again only when its text has changed.
set -eu

echo '{"private": true}' >package.json
npm install --silent --no-audit --no-fund --save-exact \
    @anthropic-ai/claude-code@2.1.358 @google/gemini-cli@0.72.0

python3 -m venv venv
venv/bin/pip install --quiet --disable-pip-version-check aider-chat==0.86.2
