// Under the TestClock no time passes between calls, so the allowance for recording lines stays spent.
import { describe, expect, it } from "@effect/vitest"
import { Effect, Exit, Fiber, Scope } from "#support/effect"
import { advance, fakePool, hold, settle } from "../support/fakePool.js"
import { here, withLogs } from "../support/logs.js"

const stay = () => Effect.never
const busyLine = here(1)
const fromBusyLine = (pool) => pool.use(stay)

/** A pool of one, whose connection is held and awaited, after a flood of calls. A call need not run to count. */
const flooded = (options = {}) =>
  Effect.gen(function* () {
    const { pool } = yield* fakePool({ maxSize: 1, waitTimeout: "1 hour", ...options })
    const holders = [yield* hold(pool), yield* hold(pool)]
    const flood = () => Array.from({ length: 6_000 }, () => fromBusyLine(pool))
    flood()
    const releaseAll = Effect.forEach(holders, ({ release }) => release)
    const siteOf = (loan) =>
      Effect.gen(function* () {
        yield* releaseAll
        const fiber = yield* Effect.fork(loan)
        yield* settle
        const { holders } = yield* pool.diagnose
        yield* Fiber.interrupt(fiber)
        return holders[0].site
      })
    return { pool, flood, releaseAll, siteOf }
  })

const expectLine = (site, line) => {
  expect(site).toContain(line)
  expect(site).not.toContain("unrecorded")
}

describe("a pool with thousands of calls a second", () => {
  it.effect("does not give a skipped call the line of another with the same callback", () =>
    withLogs(function* () {
      const { pool, siteOf } = yield* flooded()
      const site = yield* siteOf(pool.use(stay))
      expect(site).toMatch(/^an unrecorded line \(the same callback was seen at .+\)$/)
      expect(site).toContain(busyLine)
    })
  )

  it.effect("knows an inline callback again, though it is a new function each time", () =>
    withLogs(function* () {
      const { pool, siteOf } = yield* flooded()
      const loans = Array.from({ length: 21 }, () => pool.use(() => Effect.sleep(1)))
      expectLine(yield* siteOf(loans[19]), here(-1))
      expect(yield* siteOf(loans[20])).toMatch(/^an unrecorded line/)
    })
  )

  it.effect("names a rare callback's leak", () =>
    withLogs(function* (logs) {
      const { pool, releaseAll } = yield* flooded()
      const line = here(1)
      yield* Effect.forkScoped(pool.use(() => Effect.sleep("1 hour")))
      yield* Effect.all([releaseAll, advance("20 seconds")])
      expect(logs).toHaveLength(1)
      expectLine(logs[0], line)
    })
  )

  it.effect("records every loan while nobody waits", () =>
    withLogs(function* () {
      const { pool, releaseAll, siteOf } = yield* flooded()
      yield* releaseAll
      expectLine(yield* siteOf(pool.use(stay)), here())
      expectLine(yield* siteOf(Effect.scoped(Effect.flatMap(pool.get, stay))), here())
    })
  )

  it.effect("records every call again once the flood is over", () =>
    withLogs(function* () {
      const { pool, siteOf } = yield* flooded()
      yield* advance(5)
      expectLine(yield* siteOf(pool.use(stay)), here())
    })
  )

  it.effect("records every call once a caller has waited for long", () =>
    withLogs(function* () {
      const { flood, siteOf } = yield* flooded()
      yield* advance(100)
      expectLine(yield* siteOf(flood().at(-1)), busyLine)
    })
  )

  it.effect("records every call once a caller has been refused", () =>
    withLogs(function* (logs) {
      const { pool, flood, releaseAll } = yield* flooded({ maxWait: 1, leakTimeout: 500 })
      yield* Effect.flip(pool.use(stay))
      const loan = flood().at(-1)
      yield* Effect.all([releaseAll, Effect.forkScoped(loan), advance(500)])
      expect(logs.at(-1)).toContain("Possible leak")
      expectLine(logs.at(-1), busyLine)
    })
  )

  for (const isRecorded of [false, true]) {
    const title = isRecorded ? "goes on skipping beside a long loan that it can name" : "records every call"
    it.effect(isRecorded ? title : `${title} while a skipped loan is held for long`, () =>
      withLogs(function* () {
        const { pool, flood, releaseAll } = yield* flooded()
        const long = yield* Effect.fork(isRecorded ? pool.use(() => Effect.sleep("1 hour")) : pool.use(stay))
        yield* Effect.all([releaseAll, advance(100)])
        const waiter = yield* hold(pool)
        yield* Effect.forkScoped(flood().at(-1))
        yield* Effect.all([Fiber.interrupt(long), waiter.release, settle])
        expect((yield* pool.diagnose).holders[0].site.startsWith("an unrecorded line")).toBe(isRecorded)
      })
    )
  }

  it.effect("names a recorded holder beside those that it has skipped", () =>
    withLogs(function* () {
      const { pool, releaseAll } = yield* flooded()
      const scope = yield* Scope.make()
      const skipped = [pool.get, pool.get]
      yield* Effect.all([releaseAll, pool.resize({ maxSize: 3 })])
      yield* Scope.extend(Effect.all(skipped), scope)
      const line = here(1)
      yield* Scope.extend(pool.get, scope)
      yield* Effect.all([hold(pool), advance(500)])
      const { message } = yield* pool.diagnose
      expect(message).toContain("an unrecorded line holds 2 of 3")
      expect(message).toMatch(new RegExp(`${line}\\d+ holds 1 of 3`))
      yield* Scope.close(scope, Exit.void)
    })
  )
})
