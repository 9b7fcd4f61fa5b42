import { describe, expect, it } from "@effect/vitest"
import { Effect, Fiber, interruptAt, Request, RequestResolver } from "#support/effect"
import { TestDriver } from "effect-connection-pool/testing"
import { borrowId, fakePool, hold, settle } from "../support/fakePool.js"

const yields = (count) => (count === 0 ? Effect.void : Effect.repeatN(Effect.yieldNow(), count - 1))
const slow = yields(3)

const situations = {
  "an idle connection": { options: {} },
  "a hand-off": { options: {}, rival: true },
  "a ping": { options: { validateAfter: 0 } },
  "a reset": { options: { resets: true }, rival: true },
  "a connect": { options: { minSize: 0, maxUses: 1 } }
}
const borrows = {
  use: (pool) => pool.use(() => slow),
  get: (pool) => Effect.scoped(Effect.zipRight(pool.get, slow))
}

describe("interrupting a borrower at every step loses no connection and no permit", () => {
  for (const [situation, { options, rival }] of Object.entries(situations)) {
    for (const [style, borrow] of Object.entries(borrows)) {
      it.scoped(`${style}, meeting ${situation}`, () =>
        Effect.gen(function* () {
          const behaviours = { connect: slow, ping: slow, reset: slow }
          const { pool, driver } = yield* fakePool({ maxSize: 1, maxWait: 1, ...options }, behaviours)
          const expectNothingLost = Effect.map(Effect.zipRight(settle, pool.stats), (stats) =>
            expect(stats).toMatchObject({ active: 0, pending: 0, checking: 0, closing: 0, refusals: 0 })
          )
          for (let operation = 1, finished = false; !finished; operation++) {
            if (rival) yield* Effect.fork(pool.use(() => slow))
            const fiber = yield* Effect.fork(interruptAt(borrow(pool), operation))
            finished = (yield* Fiber.await(fiber))._tag === "Success"
            yield* expectNothingLost
          }
          // A forced yield takes Effect nine operations, so below 10 not even Effect.succeed ever finishes.
          for (let ops = 10; ops <= 64; ops++) {
            // Each round interrupts one step later, until the borrower gets to finish.
            for (let delay = 0, finished = false; !finished; delay++) {
              expect(delay, `a borrower that yields every ${ops} operations never finished`).toBeLessThan(500)
              if (rival) yield* Effect.fork(pool.use(() => slow))
              const fiber = yield* Effect.fork(Effect.withMaxOpsBeforeYield(borrow(pool), ops))
              yield* yields(delay)
              finished = (yield* Fiber.interrupt(fiber))._tag === "Success"
              yield* expectNothingLost
            }
          }
          const [holder] = [yield* hold(pool), yield* hold(pool)]
          expect(holder.connection.isOpen).toBe(true)
          expect(yield* pool.stats).toMatchObject({ active: 1, pending: 1, refusals: 0 })
          expect((yield* Effect.flip(borrowId(pool)))._tag).toBe("WaitQueueFullError")
          expect(yield* driver.counts).toMatchObject({ open: 1, peak: 1 })
        })
      )
    }
  }
})

it.scoped("a loan survives request batching, which can move it to another fiber", () =>
  Effect.gen(function* () {
    const { pool } = yield* fakePool({ maxSize: 3 })
    const double = RequestResolver.fromFunctionBatched((requests) => requests.map((it) => (it.request ?? it).n * 2))
    const work = (n) => pool.use(() => Effect.request(Request.of()({ n }), double))
    expect(yield* Effect.forEach([1, 2, 3], work, { batching: true, concurrency: 3 })).toEqual([2, 4, 6])
    expect(yield* pool.stats).toMatchObject({ idle: 3, active: 0, closed: 0 })
  })
)

describe("after a loan that ended badly", () => {
  it.scoped("without reset, an interrupted or dead borrower's connection is closed", () =>
    Effect.gen(function* () {
      const { pool } = yield* fakePool({ maxSize: 1 })
      yield* Fiber.interrupt((yield* hold(pool)).fiber)
      expect(yield* borrowId(pool)).toBe(2)
      yield* Effect.exit(
        pool.use(() => {
          throw new Error("thrown")
        })
      )
      expect(yield* borrowId(pool)).toBe(3)
    })
  )

  it.scoped("without reset, an ordinary failure is followed by a ping", () =>
    Effect.gen(function* () {
      const { pool, driver } = yield* fakePool({ maxSize: 1 })
      expect(yield* Effect.flip(pool.use(() => Effect.fail("no")))).toBe("no")
      expect(yield* borrowId(pool)).toBe(1)
      expect((yield* driver.counts).pings).toBe(1)
      yield* Effect.flip(pool.use((connection) => Effect.zipRight(connection.killSilently, connection.query)))
      expect(yield* borrowId(pool)).toBe(2)
    })
  )

  it.scoped("with reset, the connection is kept, and the borrower does not wait for the reset", () =>
    Effect.gen(function* () {
      const { pool, driver } = yield* fakePool({ maxSize: 1, resets: true })
      yield* Fiber.interrupt((yield* hold(pool)).fiber)
      yield* settle
      yield* driver.next("reset", TestDriver.hang)
      expect(yield* borrowId(pool)).toBe(1)
      expect(yield* pool.stats).toMatchObject({ checking: 1, idle: 0 })
    })
  )
})
