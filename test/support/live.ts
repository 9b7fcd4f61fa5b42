import { afterAll, beforeAll } from "vitest"
import { Effect, Schedule } from "#support/effect"
import { NotRun, notRun } from "./external.js"
import { startPgBouncer } from "./postgres.js"
import { startProxy } from "./proxy.js"

/** A server that lasts for the enclosing suite. `sql` runs statements as its administrator. */
export const useServer = (start, ...schema) => {
  const server = {
    sql: (...statements) =>
      Effect.promise(async () => {
        let rows
        for (const statement of statements.flat()) rows = await server.admin(statement)
        return rows
      }),
    /** Runs `statements` now, and `undo` when the test ends. */
    during: (statements, undo) => Effect.acquireRelease(server.sql(statements), () => server.sql(undo)),
    urlAt: (...ports) => server.url.replace(/127\.0\.0\.1:\d+/, ports.map((port) => `127.0.0.1:${port}`).join(","))
  }
  beforeAll(async () => {
    try {
      // This copies getters without calling them.
      Object.defineProperties(server, Object.getOwnPropertyDescriptors(await start()))
    } catch (error) {
      if (!(error instanceof NotRun)) throw error
      for (const name of ["url", "port", "admin", "socket", "caFile", "folder", "start", "stop"])
        Object.defineProperty(server, name, { get: () => notRun(error.reason) })
      return
    }
    for (const statement of schema) await server.admin(statement)
  })
  afterAll(() => server.remove?.())
  return server
}

export const proxyTo = (server, host, port) =>
  Effect.acquireRelease(
    Effect.promise(() => startProxy(server.port, host, port)),
    (proxy) => Effect.sync(proxy.close)
  )

export const bouncerTo = (server, ...settings) =>
  Effect.acquireRelease(
    Effect.promise(() => startPgBouncer(server, ...settings)),
    ({ remove }) => Effect.promise(remove)
  )

/** Repeats `effect` until `check` stops throwing. */
export const eventually = (effect, check) =>
  effect.pipe(
    Effect.tap((value) => Effect.try({ try: () => void check(value), catch: (error) => error })),
    Effect.retry({ schedule: Schedule.spaced(20), times: 1_000 })
  )

export const valueOf = (connection, sql, values) =>
  Effect.map(connection.query(sql, values), ({ rows }) => rows[0]?.value)
export const ask = (pool, sql, values) => pool.use((connection) => valueOf(connection, sql, values))
