import { readFileSync } from "node:fs"
import { Effect } from "#support/effect"
import { ConnectionPool } from "effect-connection-pool"
import { createPool, MysqlPool } from "effect-connection-pool/mysql2"
import { PgPool, Pool } from "effect-connection-pool/pg"
import { MysqlSql } from "effect-connection-pool/sql-mysql2"
import { PgSql } from "effect-connection-pool/sql-pg"
import { describe, expect, it } from "vitest"
import { checkNames, databaseNames, takenBy } from "../../src/options/names.js"

const lazy = { host: "127.0.0.1", port: 1, minSize: 0 }
const run = (effect) => Effect.runPromise(Effect.scoped(Effect.mapError(effect, (error) => error.cause ?? error)))
const inLayer = (Sql) => (options) => run(Effect.provide(Effect.void, Sql.layer({ ...lazy, ...options })))
const entries = {
  ConnectionPool: (options) => run(ConnectionPool.make({ acquire: Effect.void, ...options })),
  PgPool: (options) => run(PgPool.make({ ...lazy, ...options })),
  MysqlPool: (options) => run(MysqlPool.make({ ...lazy, ...options })),
  PgSql: inLayer(PgSql),
  MysqlSql: inLayer(MysqlSql),
  Pool: async (options) => new Pool(options).end(),
  createPool: async (options) => createPool(options).promise().end()
}
const refusalOf = (work) =>
  work.then(
    () => "none",
    (error) => (error.cause ?? error).message
  )

describe("an option that is close to one of ours", () => {
  it.each(Object.keys(entries))("is named by %s", async (entry) => {
    const meanings = {
      maxsize: "maxSize",
      max_size: "maxSize",
      maxSzie: "maxSize",
      maximumPoolSize: "maxSize",
      waitTimout: "waitTimeout",
      waitTimeoutMillis: "waitTimeout",
      heartBeatIntervall: "heartbeatInterval",
      lane: "lanes"
    }
    for (const [name, meant] of Object.entries(meanings))
      expect(await refusalOf(entries[entry]({ [name]: 5 }))).toMatch(new RegExp(`Option ${name} .* mean ${meant}\\?`))
  })

  it.each([
    ["PgPool", { connectionString: "postgres://127.0.0.1:1/" }, "url"],
    ["PgPool", { max: 5 }, "maxSize"],
    ["MysqlPool", { connectionLimit: 5 }, "maxSize"],
    ["MysqlPool", { queueLimit: 5 }, "maxWait"],
    ["Pool", { maxConnections: 5 }, "maxSize"],
    ["Pool", { replica: [] }, "replicas"],
    ["Pool", { replicas: [{ maxsize: 1 }] }, "maxSize"],
    ["PgSql", { replicas: [{ connectionString: "" }] }, "url"],
    ["createPool", { credential: () => ({}) }, "credentials"]
  ])("%s names %o, which would have no effect there", async (entry, options, meant) => {
    expect(await refusalOf(entries[entry](options))).toContain(`Did you mean ${meant}?`)
  })

  it.each([
    ["Pool", { max: 2, min: 1, poolSize: 2, query_timeout: 1, idleTimeoutMillis: 1, maxLifetimeSeconds: 1, log() {} }],
    ["Pool", { connectionTimeoutMillis: 1, schema: "jobs", retryLimit: 2, logging: false, maxsize: undefined }],
    [
      "createPool",
      { connectionLimit: 2, maxIdle: 1, password2: "second", acquireTimeout: 5, uri: "mysql://127.0.0.1:1" }
    ],
    ["PgSql", { maxConnections: 2, minConnections: 0, username: "app" }]
  ])("%s takes the options of its driver and of other libraries", async (entry, options) => {
    expect(await refusalOf(entries[entry](options))).toBe("none")
  })
})

it("every option in the drivers' own types and lists is taken", async () => {
  const namesIn = (file, from, to) => {
    const text = readFileSync(`node_modules/${file}`, "utf8")
    return [...text.slice(text.indexOf(from), text.indexOf(to, text.indexOf(from))).matchAll(/^ +(\w+)\??:/gm)].map(
      ([, it]) => it
    )
  }
  const ofPg = namesIn("@types/pg/index.d.ts", "interface ClientConfig", "export type ConnectionConfig")
  const ofPgPool = namesIn("@types/pg/index.d.ts", "interface PoolConfig", "\n}")
  const ofMysql = namesIn("mysql2/lib/connection_config.js", "const validOptions", "}")
  expect([ofPg, ofPgPool, ofMysql].map(({ length }) => length > 5)).toEqual([true, true, true])
  const all = (names) => Object.fromEntries(names.map((name) => [name, 1]))
  checkNames(all([...ofPg, ...ofPgPool]), databaseNames, takenBy.Pool)
  checkNames(all(ofMysql), databaseNames, takenBy.createPool)
  expect(await refusalOf(entries.PgPool({ lock_timeout: 5, waitTimeout: "2s" }))).toBe("none")
})
