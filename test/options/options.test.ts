import { describe, expect, it } from "@effect/vitest"
import { Cause, Config, Context, Duration, Effect, Layer, withEnv } from "#support/effect"
import { ConnectionPool, isConnectionPoolError } from "effect-connection-pool"
import { advance, borrowId, failureOf, fakePool, hold } from "../support/fakePool.js"

class Db extends Context.Tag("Db")() {}

const fromEnv = (options, variables) =>
  Layer.build(ConnectionPool.layerConfig(Db, { acquire: Effect.succeed({ id: 1 }), ...options })).pipe(
    Effect.map(Context.get(Db)),
    withEnv(variables)
  )

describe("bad options", () => {
  const bad = {
    maxSize: [0, NaN, -1, 1.5, Infinity, "10"],
    minSize: [11, -1],
    maxWait: [-1],
    maxUses: [0],
    waitTimeout: [-1, NaN, -1n, "-1 seconds", "3", [-1, 0], null],
    heartbeatInterval: [0, Duration.zero],
    idleTimeout: [-1],
    captureSites: ["false"],
    acquire: [() => {}]
  }
  for (const [option, values] of Object.entries(bad)) {
    it.scoped(`${option} names itself and the accepted form`, () =>
      Effect.gen(function* () {
        for (const value of values) {
          const error = yield* Effect.flip(fakePool({ [option]: value }))
          expect(error).toMatchObject({ _tag: "PoolConfigError", option })
          expect(error.message).toMatch(new RegExp(`^Option ${option} .*Set it to `))
          expect(isConnectionPoolError(error)).toBe(false)
        }
      })
    )
  }

  it.scoped("a bad per-call waitTimeout is a defect that names it", () =>
    Effect.gen(function* () {
      const { pool } = yield* fakePool()
      const cause = yield* Effect.flip(Effect.sandbox(borrowId(pool, { waitTimeout: -1 })))
      expect(Cause.isDie(cause) && Cause.squash(cause).option).toBe("waitTimeout")
    })
  )
})

describe("options from the environment", () => {
  it.scoped("sizes", () =>
    Effect.gen(function* () {
      for (const config of [Config.integer("DB_SIZE"), Config.string("DB_SIZE")]) {
        for (const text of ["7", " 7 ", "7\r"]) {
          expect((yield* (yield* fromEnv({ maxSize: config }, { DB_SIZE: text })).stats).maxSize).toBe(7)
        }
        for (const text of ["", " ", "0", "ten", "1,000", "3 seconds"]) {
          const error = yield* Effect.flip(fromEnv({ maxSize: config }, { DB_SIZE: text }))
          expect(Cause.pretty(Cause.fail(error))).toMatch(/DB_SIZE.*whole number of 1 or more/)
        }
      }
    })
  )

  it.scoped("a lane's limits", () =>
    Effect.gen(function* () {
      const lanes = { reports: { max: Config.string("REPORTS"), reserve: 1 } }
      const pool = yield* fromEnv({ lanes }, { REPORTS: " 2" })
      expect((yield* pool.diagnose).lanes).toMatchObject([{ lane: "reports", max: 2 }])
      const error = yield* Effect.flip(fromEnv({ lanes }, { REPORTS: "two" }))
      expect(Cause.pretty(Cause.fail(error))).toMatch(/REPORTS.*lanes.reports.max.*whole number of 1 or more/)
    })
  )

  it.scoped("an empty variable is not zero, and takes the default", () =>
    Effect.gen(function* () {
      const maxWait = Config.nested(Config.integer("WAIT"), "DB")
      const error = yield* Effect.flip(fromEnv({ maxWait }, { DB_WAIT: "" }))
      expect(Cause.pretty(Cause.fail(error))).toMatch(/DB.WAIT.*empty/)
      const pool = yield* fromEnv({ maxSize: Config.withDefault(Config.integer("SIZE"), 4) }, { SIZE: "" })
      expect((yield* pool.stats).maxSize).toBe(4)
    })
  )

  const times = [
    ...["2 seconds", "2s", " 2 S ", "2000ms", "2000 millis", "2.0 sec"].map((text) => [Config.string, text]),
    [Config.duration, "2 seconds"],
    [Config.integer, "2000"]
  ]
  it.scoped("times", () =>
    Effect.gen(function* () {
      for (const [read, text] of times) {
        const pool = yield* fromEnv({ maxSize: 1, waitTimeout: read("WAIT") }, { WAIT: text })
        const [holder, waiter] = [yield* hold(pool), yield* hold(pool)]
        yield* advance("2 seconds")
        expect((yield* failureOf(waiter.fiber)).message).toContain("within 2 s")
        yield* holder.release
      }
    })
  )

  it.scoped("a time without a unit is refused rather than guessed", () =>
    Effect.gen(function* () {
      for (const read of [Config.string, Config.duration]) {
        for (const text of ["3000", "10", "", "-1", "soon"]) {
          const error = yield* Effect.flip(fromEnv({ waitTimeout: read("DB_WAIT") }, { DB_WAIT: text }))
          expect(Cause.pretty(Cause.fail(error))).toMatch(/DB_WAIT.*"3 seconds"/)
        }
      }
    })
  )
})
