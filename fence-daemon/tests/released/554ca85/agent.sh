#!/bin/bash
# Acts of every kind, with every verdict and outcome, under policies/rules.toml.
echo one >note
mv note renamed
true >watched
true <absent
true <~/.bash_history
true <~/plans/launch
head ~/plans/launch
true >~/.noise
true >../outside/file
true >$'not-utf8-\xff'
touch -f forced
true </dev/tcp/api.example.test/8001
true </dev/tcp/127.0.0.1/8002
true </dev/tcp/unlisted.example.test/80
perl -e '
    sub address { pack "SnC4x8", 2, shift, 127, 0, 0, 1 }
    socket $_, 2, 1, 0 for SERVER, CLIENT, CLOSED;
    bind SERVER, address 8004; listen SERVER, 1; connect CLIENT, address 8004;
    bind CLOSED, address 8003;
    @spent = times'
exit 3
