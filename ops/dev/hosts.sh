#!/bin/sh
# Installs the agent hosts that tests/real_hosts drives (all, or those named) in .tools/hosts/node_modules/.bin.
set -eu

[ $# -gt 0 ] || set -- claude-code codex gemini copilot
prefix=$PWD/.tools/hosts

missing=
for host in "$@"; do
    case $host in
        claude-code) package=@anthropic-ai/claude-code version=2.1.361 ;;
        codex) package=@openai/codex version=0.182.0 ;;
        gemini) package=@google/gemini-cli version=0.72.0 ;;
        copilot) package=@github/copilot version=1.0.102 ;;
        *) echo "usage: $0 [claude-code] [codex] [gemini] [copilot]" >&2; exit 2 ;;
    esac
    grep -qs "\"version\": \"$version\"" "$prefix/node_modules/$package/package.json" ||
        missing="$missing $package@$version"
done
[ -n "$missing" ] || exit 0

sh ops/dev/install.sh node npm
mkdir -p "$prefix"
# shellcheck disable=SC2086
npm install --prefix "$prefix" --save-exact --no-package-lock --no-audit --no-fund --loglevel error $missing
