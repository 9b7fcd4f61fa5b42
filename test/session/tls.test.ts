import { describe, expect, it } from "@effect/vitest"
import { Effect } from "#support/effect"
import { MysqlPool } from "effect-connection-pool/mysql2"
import { PgPool } from "effect-connection-pool/pg"
import { PgSql } from "effect-connection-pool/sql-pg"
import { mariadb, postgres } from "../support/databases.js"
import { ask, eventually, proxyTo, useServer } from "../support/live.js"
import { withLogs } from "../support/logs.js"
import { PASSWORD } from "../support/postgres.js"
import { connect } from "../support/sqlClients.js"

const [pgServer, myServer] = [useServer(postgres.start), useServer(mariadb.start)]
const outcome = (db, options) =>
  Effect.match(
    Effect.scoped(Effect.flatMap(db.Pool.make({ maxSize: 1, ...options }), (pool) => ask(pool, db.usesTls))),
    {
      onFailure: ({ message }) => message,
      onSuccess: (tls) => (Number(tls) ? "encrypted" : "plain")
    }
  )

describe.each([
  { db: postgres, server: pgServer },
  { db: mariadb, server: myServer }
])("TLS on $db.name", ({ db, server }) => {
  it.scopedLive("verify-full checks the address, and verify-ca does not", () =>
    Effect.gen(function* () {
      // The certificate names localhost and 127.0.0.1.
      const { port } = yield* proxyTo(server, "127.0.0.2")
      const url = `${server.url.replace(/127.0.0.1:\d+/, `127.0.0.2:${port}`)}?sslrootcert=${server.caFile}&sslmode=`
      expect(yield* outcome(db, { url: `${url}verify-ca` })).toBe("encrypted")
      expect(yield* outcome(db, { url: `${url}verify-full` })).toContain("does not match")
    })
  )
})

it.scopedLive("every spelling that asks MySQL for TLS gets it, with the certificate checked", () =>
  Effect.gen(function* () {
    for (const query of [
      "ssl_mode=REQUIRED",
      "useSSL=true",
      "tls=true",
      "requireSSL=true",
      "SslMode=Required",
      "ssl=1"
    ]) {
      expect(yield* outcome(mariadb, { url: `${myServer.url}?${query}` })).toContain("certificate")
      expect(yield* outcome(mariadb, { url: `${myServer.url}?${query}&ssl_ca=${myServer.caFile}` })).toBe("encrypted")
    }
    for (const query of [`ssl_ca=${myServer.caFile}`, `sslcert=${myServer.caFile}`, "tls=skip-verify"])
      expect(yield* outcome(mariadb, { url: `${myServer.url}?${query}` })).toBe("encrypted")
    expect((yield* Effect.flip(MysqlPool.make({ url: `${myServer.url}?tls=mine` })))._tag).toBe("PoolConfigError")
  })
)

it.scopedLive("channel_binding=require is enforced, before a password is sent", () =>
  Effect.gen(function* () {
    const bound = "channel_binding=require&sslmode="
    expect(yield* outcome(postgres, { url: `${pgServer.url}?${bound}no-verify` })).toBe("encrypted")
    const proxy = Object.assign(yield* proxyTo(pgServer), { sent: "" })
    const trusted = pgServer.url.replace(`app:${PASSWORD}`, "postgres")
    for (const url of [`${pgServer.urlAt(proxy.port)}?${bound}disable`, `${trusted}?${bound}no-verify`])
      expect(yield* Effect.flip(PgPool.make({ url }))).toMatchObject({
        _tag: "ConnectError",
        message: expect.stringContaining("channel_binding")
      })
    expect(proxy.sent).not.toContain("SCRAM")
  })
)

it.live("a replica is checked as its own URL asks, with the primary's CA", () =>
  withLogs(function* (logs) {
    const opened = (primary, replica) =>
      Effect.gen(function* () {
        const { provide } = yield* connect(PgSql, `${pgServer.url}?${primary}`, {
          maxSize: 1,
          replicas: [`${pgServer.url}?${replica}`]
        })
        const [pool] = yield* provide(PgSql.replicaPools)
        return (yield* eventually(pool.stats, (stats) =>
          expect(stats.opened + stats.connectFailures).toBeGreaterThan(0)
        )).opened
      })
    expect(yield* opened("sslmode=no-verify", "")).toBe(1)
    expect(yield* opened(`sslmode=no-verify&sslrootcert=${pgServer.caFile}`, "sslmode=verify-full")).toBe(1)
    expect(logs).toEqual([])
    expect(yield* opened("sslmode=no-verify", "sslmode=verify-full")).toBe(0)
  })
)
