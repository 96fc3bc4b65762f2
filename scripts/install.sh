# Installs missing programs from the system's package manager, and says so first.

as_root() {
  if [ "$(id -u)" = 0 ]; then "$@"; else sudo "$@"; fi
}

# install_package DEBIAN_NAME OTHER_NAME
install_package() {
  if command -v apt-get >/dev/null; then
    echo "Installing $1 with apt-get."
    as_root apt-get update -qq
    as_root env DEBIAN_FRONTEND=noninteractive apt-get install -y -qq --no-install-recommends "$1"
  elif command -v dnf >/dev/null; then
    echo "Installing $2 with dnf."
    as_root dnf install -y "$2"
  elif command -v pacman >/dev/null; then
    echo "Installing $2 with pacman."
    as_root pacman -S --noconfirm "$2"
  elif command -v brew >/dev/null; then
    echo "Installing $2 with brew."
    brew install "$2"
  else
    echo "No known package manager was found. Install $2, then run this again." >&2
    exit 1
  fi
}

# need COMMAND DEBIAN_NAME OTHER_NAME
need() {
  command -v "$1" >/dev/null || install_package "$2" "$3"
}

# Keeps the packages of tests/python/requirements.txt in an environment under target/.
need_python() {
  local wanted=tests/python/requirements.txt environment=target/python
  cmp -s "$wanted" "$environment/requirements.txt" && return
  python3 -c 'import ensurepip' 2>/dev/null || install_package python3-venv python3
  echo "Installing the Python packages of $wanted into $environment."
  python3 -m venv "$environment"
  "$environment/bin/pip" install --quiet --disable-pip-version-check -r "$wanted"
  cp "$wanted" "$environment/requirements.txt"
}

# npm_install MANIFEST DIRECTORY
npm_install() {
  cmp -s "$1" "$2/node_modules/.installed.json" && return
  echo "Installing the Node packages of $1 into $2."
  mkdir -p "$2"
  cmp -s "$1" "$2/package.json" || cp "$1" "$2"
  npm install --prefix "$2" --silent --no-audit --no-fund --ignore-scripts
  cp "$1" "$2/node_modules/.installed.json"
}

need_node() {
  need npm npm npm
  npm_install tests/node/package.json target/node
  npm_install examples/package.json examples
}

# Debian has no package of Helm, so it comes from conda-forge where micromamba is at hand.
need_helm() {
  PATH=$PATH:$PWD/target/helm/bin
  command -v helm >/dev/null && return
  if command -v micromamba >/dev/null; then
    echo "Installing Helm into target/helm."
    micromamba create --quiet --yes --prefix "$PWD/target/helm" --channel conda-forge kubernetes-helm >/dev/null
  else
    install_package helm helm
  fi
}
