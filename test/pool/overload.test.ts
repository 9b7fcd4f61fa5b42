import { describe, expect, it } from "@effect/vitest"
import { adjustClock, Cause, Effect, Exit, interruptNow, runForkHere } from "#support/effect"
import { advance, fakePool, settle } from "../support/fakePool.js"

const STEP = 10

/** Callers on a default pool of 10. Their loans and their patience end on steps, which spares TestClock a sleep for each. */
const makeLoad = Effect.gen(function* () {
  const { pool } = yield* fakePool({ captureSites: false })
  const runFork = yield* runForkHere
  const planned = new Map()
  const later = (millis, act) => planned.set(load.now + millis, [...(planned.get(load.now + millis) ?? []), act])
  const fibers = new Set()
  yield* Effect.addFinalizer(() => Effect.sync(() => fibers.forEach((fiber) => interruptNow(fiber))))
  const load = {
    now: 0,
    stalledUntil: 0,
    outcomes: [],
    call: ({ hold, patience, next }) => {
      const began = load.now
      const work = Effect.async((resume) => {
        const end = () => (load.now < load.stalledUntil ? later(STEP, end) : resume(Effect.void))
        later(hold, end)
      })
      const fiber = runFork(pool.use(() => work))
      fibers.add(fiber)
      if (patience) later(patience, () => interruptNow(fiber))
      fiber.addObserver((exit) => {
        const error = Exit.isFailure(exit) && !Exit.isInterrupted(exit) && Cause.squash(exit.cause)
        const kind = error ? error._tag : Exit.isSuccess(exit) ? "served" : "gave up"
        load.outcomes.push({ kind, at: load.now, took: load.now - began, message: error.message })
        fibers.delete(fiber)
        if (kind === "served") next?.()
        else if (next) later(STEP, next)
      })
      return fiber
    },
    workers: (count, caller) => {
      const loop = () => load.call({ ...caller, next: () => load.done || loop() })
      for (let n = 0; n < count; n++) loop()
    },
    run: (millis, eachStep = () => {}) =>
      Effect.gen(function* () {
        for (const end = load.now + millis; load.now < end;) {
          eachStep()
          yield* Effect.zipRight(settle, adjustClock(STEP))
          load.now += STEP
          for (const act of planned.get(load.now) ?? []) act()
          planned.delete(load.now)
        }
      }),
    between: (from, to, kind) => load.outcomes.filter((it) => it.at >= from && it.at < to && it.kind === kind)
  }
  yield* Effect.addFinalizer(() => Effect.sync(() => (load.done = true)))
  return load
})

describe("overload, under default options", () => {
  for (const times of [2, 10]) {
    for (const patience of [1_000, undefined]) {
      it.scoped(`at ${times}x, with callers that give up ${patience ? "after a second" : "never"}`, () =>
        Effect.gen(function* () {
          const load = yield* makeLoad
          const offer = () => Array.from({ length: times * 5 }, () => load.call({ hold: 20, patience }))
          const lost = () => load.outcomes.find(({ kind }) => kind !== "served")
          while (!lost()) yield* load.run(100, offer)
          expect(lost().kind).toBe(patience ? "gave up" : "WaitTimeoutError")
          const from = lost().at + 3_000
          yield* load.run(7_000, offer)
          for (let second = from; second < from + 4_000; second += 1_000) {
            const served = load.between(second, second + 1_000, "served").length
            const refused = load.between(second, second + 1_000, "WaitQueueFullError")
            expect(served).toBeGreaterThanOrEqual(400)
            expect(refused.filter(({ took }) => took === 0).length).toBeGreaterThan((times * 500 - served) / 2)
            expect(refused[0].message).toMatch(/is overloaded.*would wait \d/)
          }

          // Once nothing comes back, nobody is refused; and once the load has gone, neither.
          load.stalledUntil = load.now + 4_000
          const calm = load.now + 500
          yield* load.run(500)
          load.call({ hold: 20 })
          yield* load.run(3_100)
          expect(load.between(calm, Infinity, "WaitQueueFullError")).toEqual([])
          if (!patience)
            expect(load.outcomes.at(-1)).toMatchObject({
              kind: "WaitTimeoutError",
              took: expect.closeTo(3_000, -1.5)
            })
        })
      )
    }
  }

  for (const patience of [undefined, 1_000, 600]) {
    it.scoped(`steady workers with a patience of ${patience} are not refused, nor for long after a stall`, () =>
      Effect.gen(function* () {
        const load = yield* makeLoad
        load.workers(100, { hold: 50, patience })
        yield* load.run(3_000)
        expect(new Set(load.outcomes.map(({ kind }) => kind))).toEqual(new Set(["served"]))
        load.stalledUntil = 7_000
        yield* load.run(13_000)
        expect(load.outcomes.some(({ kind }) => kind === (patience ? "gave up" : "WaitTimeoutError"))).toBe(true)
        expect([
          load.between(14_000, Infinity, "WaitQueueFullError"),
          load.between(14_000, 16_000, "served").length
        ]).toEqual([[], 400])
      })
    )
  }

  it.scoped("refusals end when those who were being lost have made way for patient callers", () =>
    Effect.gen(function* () {
      const load = yield* makeLoad
      yield* load.run(2_000, () => Array.from({ length: 4 }, () => load.call({ hold: 50, patience: 300 })))
      load.workers(100, { hold: 50 })
      yield* load.run(10_000)
      expect(load.between(2_000, 3_000, "WaitQueueFullError")).not.toEqual([])
      expect(load.between(10_000, Infinity, "WaitQueueFullError")).toEqual([])
    })
  )

  it.scoped("a burst's impatient tenth, who all leave at once, get nobody refused", () =>
    Effect.gen(function* () {
      const load = yield* makeLoad
      const offer = () =>
        Array.from({ length: 100 }, (_, n) => load.call({ hold: 20, patience: n < 10 ? 300 : undefined }))
      for (let burst = 0; burst < 2; burst++) {
        yield* load.run(100, offer)
        yield* load.run(2_000, () => load.now % 100 || load.call({ hold: 20 }))
      }
      expect(new Set(load.outcomes.map(({ kind }) => kind))).toEqual(new Set(["served", "gave up"]))
    })
  )

  for (const patience of [20, 100, 400]) {
    it.scoped(`one worker in ten that gives up after ${patience} ms gets nobody refused`, () =>
      Effect.gen(function* () {
        const load = yield* makeLoad
        for (let n = 0; n < 10; n++) {
          load.workers(9, { hold: 50 })
          load.workers(1, { hold: 50, patience })
        }
        yield* load.run(5_000)
        expect(new Set(load.outcomes.map(({ kind }) => kind))).toEqual(new Set(["served", "gave up"]))
      })
    )
  }
})

describe("interruptions on purpose", () => {
  /** Like `Effect.forEach`: a refusal, or the bad item at `failsAt`, interrupts all the others. */
  const batch = (load, size, failsAt) => {
    const calls = []
    const callOff = () => calls.forEach((fiber) => interruptNow(fiber))
    for (let n = 0; n < size; n++) calls.push(load.call({ hold: STEP }))
    for (const [n, fiber] of calls.entries())
      fiber.addObserver((exit) => (n === failsAt || (Exit.isFailure(exit) && !Exit.isInterrupted(exit))) && callOff())
  }
  const count = (load, kind, from = 0) => load.between(from, Infinity, kind).length

  for (const [size, failsAt, period] of [
    [200, 30, 300],
    [60, 20, 100],
    [600, 300, 700],
    [1_200, 600, 1_300]
  ]) {
    it.scoped(`a batch of ${size} that fails twice at item ${failsAt} is then served every ${period} ms`, () =>
      Effect.gen(function* () {
        const load = yield* makeLoad
        for (let round = 0; round < 4; round++) {
          batch(load, size, round < 2 ? failsAt : undefined)
          yield* load.run(period, () => load.now % 100 || load.call({ hold: STEP }))
        }
        expect(count(load, "gave up")).toBeGreaterThan(size / 2)
        expect([count(load, "WaitQueueFullError"), count(load, "gave up", 2 * period)]).toEqual([0, 0])
      })
    )
  }

  it.scoped("a batch that fails in front of another gets nobody refused", () =>
    Effect.gen(function* () {
      const load = yield* makeLoad
      batch(load, 1_500, 400)
      batch(load, 1_000)
      yield* load.run(1_600, () => load.call({ hold: STEP }))
      expect([count(load, "gave up") > 1_000, count(load, "WaitQueueFullError")]).toEqual([true, 0])
    })
  )

  for (const [size, cache, period] of [
    [200, 20, 100],
    [30, 20, 10],
    [40, 100, 20],
    [600, 300, 400],
    [1_000, 600, 650]
  ]) {
    it.scoped(`${size} reads every ${period} ms that race a cache of ${cache} ms get nobody refused`, () =>
      Effect.gen(function* () {
        const load = yield* makeLoad
        yield* load.run(2_000, () => {
          if (load.now % period === 0) for (let n = 0; n < size; n++) load.call({ hold: STEP, patience: cache })
          if (load.now % 50 === 0) load.call({ hold: STEP })
        })
        expect([count(load, "gave up") > size, count(load, "WaitQueueFullError")]).toEqual([true, 0])
      })
    )
  }

  it.scoped("refusals end with the overload, though each would call off a batch that comes again", () =>
    Effect.gen(function* () {
      const load = yield* makeLoad
      yield* load.run(2_000, () => Array.from({ length: 20 }, () => load.call({ hold: STEP, patience: 300 })))
      expect(count(load, "WaitQueueFullError")).toBeGreaterThan(0)
      yield* load.run(1_800, () => (load.now % 600 === 200 ? batch(load, 400) : load.call({ hold: STEP })))
      expect(count(load, "WaitQueueFullError", 2_600)).toBe(0)
    })
  )
})

it.scoped("borrowers that die of a defect are not taken for callers that gave up", () =>
  Effect.gen(function* () {
    const { pool } = yield* fakePool({ maxSize: 2, resets: true })
    const request = (n) => Effect.exit(pool.use(() => Effect.delay(n % 4 ? Effect.die("a bug") : Effect.void, STEP)))
    const burst = Effect.forEach([...Array(30).keys()], request, { concurrency: 30 })
    for (let round = 0; round < 5; round++) yield* Effect.all([burst, advance(150)], { concurrency: 2 })
    expect(yield* pool.stats).toMatchObject({ borrows: 150, refusals: 0 })
  })
)
