// The manual's recipe for Prisma, as it stands there, with a generated client.
import { execFileSync } from "node:child_process"
import { readFileSync, writeFileSync } from "node:fs"
import { join } from "node:path"
import { findConnectionPoolError } from "effect-connection-pool"
import { afterAll, beforeAll, expect, it, vi } from "vitest"
import { useServer } from "../../test/support/live.js"
import { startPostgres } from "../../test/support/postgres.js"

const server = useServer(
  startPostgres,
  `SET ROLE app;
  CREATE TABLE orders (id int, tenant text); INSERT INTO orders SELECT id, n FROM generate_series(0, 9) n, generate_series(1, 3) id;
  ALTER TABLE orders ENABLE ROW LEVEL SECURITY, FORCE ROW LEVEL SECURITY;
  CREATE POLICY own ON orders USING (tenant = current_setting('app.tenant'))`
)
const tenants = Array.from({ length: 10 }, (_, n) => String(n))
let recipe

beforeAll(async () => {
  const cwd = import.meta.dirname
  // The schema engine is for migrations only. Given a path, Prisma does not download it.
  const env = { ...process.env, CHECKPOINT_DISABLE: "1", PRISMA_SCHEMA_ENGINE_BINARY: process.execPath }
  execFileSync("npm", ["ci", "--ignore-scripts", "--no-audit", "--no-fund"], { cwd })
  execFileSync("npx", ["prisma", "generate", "--schema", "schema.prisma"], { cwd, env })
  const [, code] = /### Prisma\n.*?```js\n(.*?)```/s.exec(readFileSync("docs/tenants.md", "utf8"))
  const file = join(cwd, "generated/recipe.ts")
  writeFileSync(
    file,
    `${code.replace("./generated/prisma/client.js", "./client.js").replace("/v4/", "/")}\nexport { pool }`
  )
  vi.stubEnv("DATABASE_URL", server.url)
  recipe = await import(file)
})
afterAll(() => recipe?.pool.end())

it("concurrent findUnique calls of ten tenants each get their own rows", async () => {
  const request = (tenant) =>
    recipe.asTenant(tenant, async (prisma) => {
      const rows = await Promise.all([1, 2, 3].map((id) => prisma.orders.findUnique({ where: { id } })))
      return rows.map((row) => `${row.tenant}:${row.id}`)
    })
  const requests = [...tenants, ...tenants, ...tenants]
  expect(await Promise.all(requests.map(request))).toEqual(requests.map((n) => [1, 2, 3].map((id) => `${n}:${id}`)))
  expect(recipe.pool.listenerCount("error")).toBe(0)
})

it("so do their transactions, which cannot write another tenant's row", async () => {
  const request = (tenant) =>
    recipe.asTenant(tenant, (prisma) =>
      prisma.$transaction(async (tx) => {
        await tx.orders.create({ data: { id: 4, tenant } })
        return tx.orders.count()
      })
    )
  expect(await Promise.all(tenants.map(request))).toEqual(Array(10).fill(4))
  const trespass = recipe.asTenant("1", (prisma) => prisma.orders.create({ data: { id: 5, tenant: "2" } }))
  await expect(trespass).rejects.toThrow("row-level security")
})

it("a transaction on a full pool gets the pool's error, since Prisma waits for longer", async () => {
  const clients = await Promise.all(tenants.map(() => recipe.pool.connect()))
  const error = await recipe.asTenant("1", (prisma) => prisma.$transaction((tx) => tx.orders.count())).catch((it) => it)
  for (const client of clients) client.release()
  expect(findConnectionPoolError(error)?._tag).toBe("WaitTimeoutError")
})
