import { describe, expect, it } from "@effect/vitest"
import { Effect, Exit, Scope } from "#support/effect"
import { advance, fakePool, hold, settle } from "../support/fakePool.js"
import { here, withLogs } from "../support/logs.js"

describe("leak warnings", () => {
  it.effect("name the line, the span and the time, once, and say when the connection is back", () =>
    withLogs(function* (logs) {
      const { pool } = yield* fakePool({ name: "orders" })
      yield* advance("7 seconds")
      const line = here(1)
      const slow = pool.use(() => Effect.sleep("65 seconds"))
      yield* Effect.fork(Effect.withSpan(slow, "checkout"))
      yield* advance(19_999)
      expect(logs).toEqual([])
      yield* advance(1)
      expect(logs).toEqual([
        expect.stringMatching(/^WARN Possible leak in pool "orders": .* for 20 s, in span "checkout"/)
      ])
      expect(logs[0]).toContain(line)
      yield* advance("45 seconds")
      expect(logs).toHaveLength(2)
      expect(logs[1]).toMatch(/^INFO .* is back in pool "orders" after 65 s/)
      expect((yield* pool.stats).leaks).toBe(1)
    })
  )

  it.effect("name a loan made with get as exactly", () =>
    withLogs(function* (logs) {
      const { pool } = yield* fakePool({ leakTimeout: "1 second" })
      const scope = yield* Scope.make()
      const line = here(1)
      yield* Scope.extend(pool.get, scope)
      yield* Effect.all([advance("1 second"), Scope.close(scope, Exit.void), settle])
      expect(logs).toEqual([expect.stringContaining(line), expect.stringContaining(line)])
    })
  )

  it.effect("say when captureSites is off", () =>
    withLogs(function* (logs) {
      const { pool } = yield* fakePool({ captureSites: false })
      yield* Effect.zipRight(hold(pool), advance("20 seconds"))
      expect(logs).toEqual([expect.stringContaining("captureSites is off")])
    })
  )
})
