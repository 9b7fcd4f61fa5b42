#!/usr/bin/env bash
# Checks the package as users get it: from a tarball and from the last commit, beside each version of Effect.
set -euo pipefail
repo=$(cd "$(dirname "$0")/.." && pwd)
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
cd "$repo"

npm pack --silent --pack-destination "$scratch"
tarball=$(echo "$scratch"/*.tgz)
npx publint "$tarball"
npx attw --profile esm-only --format ascii "$tarball" | grep -v '^$' | tail -n 5

install() { npm install --silent --no-audit --no-fund "$@"; }
compile() { "$repo/node_modules/.bin/tsc" --strict --module nodenext --target es2022 --lib esnext,dom "$@"; }

for version in 3 4; do
  root=effect-connection-pool wrong=effect-connection-pool/v4
  if [ $version = 4 ]; then read -r root wrong <<<"$wrong $root"; fi
  # Each entry point, with the packages that the README's table gives for it.
  table=$(awk -F'|' -v column=$((version + 1)) '$2 ~ /`\// { gsub(/`/, ""); print $2, $column }' "$repo/README.md")

  for source in "$tarball" "git+file://$repo"; do
    cd "$(mktemp -d -p "$scratch")"
    echo '{ "type": "module" }' >package.json
    install "effect@$version" "$source"
    test ! -e node_modules/pg
    cat >main.ts <<TS
import { Effect } from "effect"
import { ConnectionPool, isConnectionPoolError } from "$root"
import { TestDriver } from "$root/testing"

const id: number = await Effect.gen(function* () {
  const pool = yield* ConnectionPool.make({ ...(yield* TestDriver.make()).lifecycle, maxSize: 1 })
  // @ts-expect-error the connection has a type
  pool.use((connection) => connection.nothing)
  return yield* pool.use((connection) => Effect.succeed(connection.id))
}).pipe(Effect.catchIf(isConnectionPoolError, Effect.die), Effect.scoped, Effect.runPromise)
if (id !== 1) throw new Error(\`borrowed connection \${id}\`)
TS
    compile main.ts
    node main.js
    node -e "if (!require('$root').ConnectionPool.make) process.exit(1)" --input-type=commonjs
    echo "$root works, with types, from ${source##*/}"
  done

  while read -r entry packages; do
    # shellcheck disable=SC2086
    [ -z "$packages" ] || install $packages
    # pg and mysql2 have names in common, so each entry point gets a namespace.
    echo "export * as ${entry//[\/-]/_} from \"$root$entry\"" >>all.ts
    node --input-type=module -e "import '$root$entry'"
    message=$(node --input-type=module -e "import '$wrong$entry'" 2>&1) && exit 1
    grep -q "is installed.* $root$entry\b" <<<"$message"
  done <<<"$table"
  compile --skipLibCheck all.ts

  echo "Every entry point installs as the README says beside Effect $version"
done

# Installs as a page says in the line that ends with this comment, and runs the example that follows.
check_start() {
  cd "$(mktemp -d -p "$scratch")"
  echo '{ "type": "module" }' >package.json
  POOL=$tarball bash -c "$(grep "^npm install .*# $2" "$repo/$1")" >/dev/null
  awk -v mark="# $2" '$0 ~ mark "$" && /^npm/ { seen = 1 } seen && /^```ts/ { on = 1; next } on && /^```/ { exit } on' "$repo/$1" >main.ts
  compile --types node main.ts
  (cd "$repo" && npx tsx scripts/withPostgres.ts node "$OLDPWD/main.js") | grep -qx hello
  echo "The start for $2 serves a query"
}
check_start README.md "Effect 4"
check_start README.md "Promise code"
check_start docs/effect-3.md "Effect 3"
