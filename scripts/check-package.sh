#!/usr/bin/env bash
# Checks the package as users get it: from a tarball and from the last commit, with only effect beside it.
set -euo pipefail
repo=$(cd "$(dirname "$0")/.." && pwd)
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
cd "$repo"

npm pack --silent --pack-destination "$scratch"
tarball=$(echo "$scratch"/*.tgz)
npx publint --strict "$tarball"
npx attw --profile esm-only --format ascii "$tarball" | grep -v '^$' | tail -n 5

for source in "$tarball" "git+file://$repo"; do
  cd "$(mktemp -d -p "$scratch")"
  echo '{ "type": "module" }' >package.json
  npm install --silent --no-audit --no-fund effect@3 "$source"
  test ! -e node_modules/pg
  cat >main.ts <<'TS'
import { Effect } from "effect"
import { ConnectionPool, isConnectionPoolError } from "effect-connection-pool"
import { TestDriver } from "effect-connection-pool/testing"

const id: number = await Effect.gen(function* () {
  const pool = yield* ConnectionPool.make({ ...(yield* TestDriver.make()).lifecycle, maxSize: 1 })
  // @ts-expect-error the connection has a type
  pool.use((connection) => connection.nothing)
  return yield* pool.use((connection) => Effect.succeed(connection.id))
}).pipe(Effect.catchIf(isConnectionPoolError, Effect.die), Effect.scoped, Effect.runPromise)
if (id !== 1) throw new Error(`borrowed connection ${id}`)
TS
  "$repo/node_modules/.bin/tsc" --strict --module nodenext --target es2022 --lib esnext,dom main.ts
  node main.js
  node -e 'if (!require("effect-connection-pool").ConnectionPool.make) process.exit(1)' --input-type=commonjs
  echo "The root entry point works, with types, from ${source##*/}"
done
