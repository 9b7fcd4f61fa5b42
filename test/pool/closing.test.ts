import { readFileSync } from "node:fs"
import { describe, expect, it } from "@effect/vitest"
import { Effect, Exit, exitOf, Fiber, Scope, version } from "#support/effect"
import { TestDriver } from "effect-connection-pool/testing"
import { supervise } from "../../src/pool/fibers.js"
import { advance, borrowId, failureOf, fakePool, hold, settle } from "../support/fakePool.js"
import { withLogs } from "../support/logs.js"
import { runScript } from "../support/scripts.js"

const closablePool = (options, behaviours) =>
  Effect.gen(function* () {
    const scope = yield* Scope.make()
    const made = yield* Scope.extend(fakePool(options, behaviours), scope)
    return { ...made, close: Effect.tap(Effect.fork(Scope.close(scope, Exit.void)), settle) }
  })

describe("closing", () => {
  it.scoped("turns waiters away, lets a slow borrower finish, and forces a stuck one at closeTimeout", () =>
    Effect.gen(function* () {
      const { pool, driver, close } = yield* closablePool({ maxSize: 3, minSize: 2, maxWait: 0 })
      yield* driver.next("connect", TestDriver.hang)
      const slow = yield* Effect.fork(pool.use((connection) => Effect.delay(connection.query, "2 seconds")))
      const [stuck, waiter] = [yield* hold(pool), yield* hold(pool)]
      expect(yield* pool.stats).toMatchObject({ active: 2, connecting: 1, pending: 1 })

      const closing = yield* close
      expect((yield* failureOf(waiter.fiber))._tag).toBe("PoolClosedError")
      expect((yield* Effect.flip(borrowId(pool)))._tag).toBe("PoolClosedError")
      yield* advance(4_999)
      yield* Fiber.join(slow)
      expect([stuck.connection.isOpen, exitOf(closing)]).toEqual([true, null])
      yield* advance(1)
      yield* Fiber.join(closing)
      yield* stuck.release
      expect(yield* driver.counts).toMatchObject({ opened: 2, closed: 2 })
      expect(yield* pool.stats).toMatchObject({ total: 0, connecting: 0, closing: 0, ready: false })
    })
  )

  it.effect("ends as soon as the last borrower is done, and its timers end with it", () =>
    withLogs(function* (logs) {
      const { pool, driver, close } = yield* closablePool({ closeTimeout: "1 minute" })
      const holder = yield* hold(pool)
      const closing = yield* close
      yield* Effect.all([holder.release, Fiber.join(closing), advance("1 hour")])
      expect(yield* driver.counts).toMatchObject({ attempts: 10, open: 0, pings: 0 })
      expect(logs).toEqual([])
    })
  )

  it.scoped("drains just the same when the program is interrupted", () =>
    Effect.gen(function* () {
      let made
      const program = yield* Effect.fork(
        Effect.scoped(Effect.flatMap(fakePool(), (it) => ((made = it), TestDriver.hang)))
      )
      yield* Effect.repeatN(settle, 2)
      const holder = yield* hold(made.pool)
      yield* Effect.zipRight(Fiber.interruptFork(program), advance("4 seconds"))
      expect([holder.connection.isOpen, exitOf(program)]).toEqual([true, null])
      yield* Effect.zipRight(holder.release, Fiber.await(program))
      expect((yield* made.driver.counts).open).toBe(0)
    })
  )

  it.scoped("an interruption in the middle does not cut the close short", () =>
    Effect.gen(function* () {
      const { pool, driver, close } = yield* closablePool()
      yield* hold(pool)
      const closing = yield* close
      yield* Effect.all([Fiber.interruptFork(closing), advance("5 seconds"), Fiber.await(closing)])
      expect((yield* driver.counts).open).toBe(0)
    })
  )

  it.scoped("does not wait past closeTimeout for a finalizer", () =>
    Effect.gen(function* () {
      const { close } = yield* closablePool({ closeTimeout: "2 seconds" }, { close: TestDriver.hang })
      const closing = yield* close
      yield* advance("2 seconds")
      expect(exitOf(closing)).toEqual(Exit.void)
    })
  )

  it("lets the process exit by itself", async () => {
    const { stdout } = await runScript(readFileSync("test/pool/exits.ts", "utf8"), version, {}, 25_000)
    expect(stdout).toContain("closed 3 of 3")
  })

  it.effect("a timer that fails is logged and restarted", () =>
    withLogs(function* (logs) {
      let runs = 0
      const step = Effect.suspend(() => (++runs === 1 ? Effect.die("broken") : TestDriver.hang))
      yield* Effect.fork(supervise("heartbeat", step))
      yield* advance("1 second")
      expect(runs).toBe(2)
      expect(logs).toEqual([expect.stringMatching(/^ERROR .*heartbeat failed.*broken/)])
    })
  )
})
