#!/bin/sh
# Installs those of the named programs that are missing, through apt, Homebrew or micromamba.
# What micromamba installs stays in .tools/, which the Makefile puts on PATH.
set -eu

has() { command -v "$1" >/dev/null 2>&1; }

is_present() {
    case $1 in
        redis-server) has redis-server || has valkey-server ;;
        *) has "$1" ;;
    esac
}

with_apt() {
    case $1 in
        firefox) package=firefox-esr ;;
        promtool) package=prometheus ;;
        node) package=nodejs ;;
        rpmbuild) package=rpm ;;
        dpkg-deb) package=dpkg ;;
        systemd-analyze) package=systemd ;;
        *) package=$1 ;;
    esac
    sudo=
    [ "$(id -u)" = 0 ] || sudo=sudo
    [ -n "${apt_is_updated:-}" ] || $sudo apt-get update -qq
    apt_is_updated=yes
    $sudo env DEBIAN_FRONTEND=noninteractive apt-get install -qq -y --no-install-recommends "$package"
}

with_brew() {
    case $1 in
        redis-server) brew install redis ;;
        promtool) brew install prometheus ;;
        npm) brew install node ;;
        rpmbuild) brew install rpm ;;
        dpkg-deb) brew install dpkg ;;
        *) brew install "$1" ;;
    esac
}

with_micromamba() {
    micromamba create --quiet --yes --prefix "$PWD/.tools/$1" --override-channels --channel conda-forge "$1"
    mkdir -p .tools/bin
    ln -sf "../$1/bin/$1" .tools/bin/
}

for program in "$@"; do
    is_present "$program" && continue
    echo "Installing $program" >&2
    # Debian 12 has no geckodriver, and its docker-compose predates the Compose specification.
    if { [ "$program" = docker-compose ] || [ "$program" = geckodriver ]; } && has micromamba; then
        with_micromamba "$program"
    elif [ "$program" = redis-server ] && has micromamba && [ "$(id -u)" != 0 ]; then
        with_micromamba "$program"
    elif has apt-get && { [ "$(id -u)" = 0 ] || has sudo; }; then
        with_apt "$program"
    elif has brew; then
        with_brew "$program"
    elif [ "$program" = redis-server ] && has micromamba; then
        with_micromamba "$program"
    else
        echo "Cannot install $program without apt (as root or with sudo), Homebrew or micromamba." >&2
        echo "Install it with this system's package manager, then run make again." >&2
        exit 1
    fi
done
