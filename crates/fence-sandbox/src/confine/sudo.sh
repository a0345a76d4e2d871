#!/bin/sh
# The sudo of a fence session. It asks for no password, and keeps the caller's variables.
user=root group='' shell='' login='' background='' keeps=''

fail() {
    echo "sudo: $*" >&2
    exit 1
}

while [ $# -gt 0 ]; do
    case $1 in
    --) shift && break ;;
    -u | --user) user=${2:?} && shift ;;
    -g | --group) group=${2:?} && shift ;;
    -D | --chdir) cd "${2:?}" && shift || exit 1 ;;
    -p | --prompt) shift ;;
    --user=*) user=${1#*=} ;;
    --group=*) group=${1#*=} ;;
    -u?*) user=${1#-u} ;;
    -g?*) group=${1#-g} ;;
    -i | --login) login=yes ;;
    -s | --shell) shell=yes ;;
    -b | --background) background=yes ;;
    -v | --validate | -K | --remove-timestamp) exit 0 ;;
    -k | --reset-timestamp) [ $# -gt 1 ] || exit 0 ;;
    -l | --list) echo "(ALL : ALL) NOPASSWD: ALL" && exit 0 ;;
    -V | --version) echo "sudo of a fence session" && exit 0 ;;
    -E | --preserve-env) keeps=${keeps:-yes} ;;
    -H | --set-home) keeps=no ;;
    -[APSn] | --preserve-env=* | --stdin | --non-interactive | --askpass) ;;
    -[AEHPSbiknsv]?*)
        # Several letters after one dash.
        letters=$1 rest=${1#-?}
        shift
        set -- "${letters%"$rest"}" "-$rest" "$@"
        continue
        ;;
    -*) fail "this session's sudo does not have the option $1" ;;
    *) break ;;
    esac
    shift
done

entry=$(getent passwd "${user#\#}") || fail "unknown user $user"
name=${entry%%:*} its_shell=${entry##*:} home=${entry%:*}
home=${home##*:}
[ -x /usr/bin/fence-setpriv ] || fail "only the session's user and root may use sudo"
[ "$keeps" = yes ] && [ -z "$login" ] && home=$HOME
if [ $# = 0 ]; then
    [ "$login$shell" ] || fail "name a command, or give -i or -s"
    set -- "$its_shell" ${login:+-l}
elif [ "$login$shell" ]; then
    set -- "$its_shell" ${login:+-l} -c '"$@"' sudo env "$@"
fi
if [ "$login" ]; then
    set -- /bin/sh -c 'cd 2>/dev/null; exec "$@"' sudo "$@"
fi
group=${group#\#}
set -- /usr/bin/fence-setpriv --reuid "$name" --regid "${group:-$(id -g "$name")}" --init-groups \
    /usr/bin/env HOME="$home" USER="$name" LOGNAME="$name" \
    SUDO_USER="$(id -un)" SUDO_UID="$(id -u)" SUDO_GID="$(id -g)" \
    PATH="/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin:$PATH" "$@"
if [ "$background" ]; then
    "$@" &
else
    exec "$@"
fi
