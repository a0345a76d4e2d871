#cloud-config
# Makes a new Debian or Ubuntu VM ready for agents. Fill in fence-package.env first.

groups:
  - fence

users:
  - default
  - name: agent
    groups: fence
    shell: /bin/bash

package_update: true
packages:
  - curl

write_files:
  # Where you put the .deb from `cargo xtask package`, and what sha256sum prints for it.
  - path: /etc/fence-package.env
    content: |
      URL=https://files.example.com/fence_0.1.0_amd64.deb
      SHA256=0000000000000000000000000000000000000000000000000000000000000000

  - path: /etc/fence/fence.toml
    content: |
      version = 1
      socket_group = "fence"
      listen = "127.0.0.1:9477"

      # For a Prometheus on another machine. It needs no token, so let only that machine reach the port.
      [metrics]
      listen = "0.0.0.0:9478"
      labels = ["team", "task"]
      sessions = true

      # Either keeps the record when the VM is gone.
      #[otlp]
      #endpoint = "https://collector.example.com:4318"
      #[nats]
      #url = "nats://nats.example.com:4222"

  - path: /usr/local/sbin/install-fence
    permissions: "0755"
    content: |
      #!/bin/sh
      set -eu
      . /etc/fence-package.env
      cd "$(mktemp -d)"
      curl --fail --silent --show-error --location --retry 5 --output fence.deb "$URL"
      echo "$SHA256  fence.deb" | sha256sum --check --quiet
      DEBIAN_FRONTEND=noninteractive apt-get install -y -o Dpkg::Options::=--force-confold ./fence.deb
      systemctl is-active fence
      fencectl doctor

runcmd:
  - [/usr/local/sbin/install-fence]
