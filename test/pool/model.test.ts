import fc from "fast-check"
import { expect, it } from "vitest"
import { Cause, Effect, Exit, Fiber, onTestClock, Scope, seeded, Tracer, withLogger } from "#support/effect"
import { ConnectionPool } from "effect-connection-pool"
import { TestDriver } from "effect-connection-pool/testing"
import { advance, fakePool, oddValues, settle, stallableClock } from "../support/fakePool.js"

const step = (weight, kind, argument = fc.nat(20)) => ({ weight, arbitrary: fc.tuple(fc.constant(kind), argument) })
const steps = fc.array(
  fc.oneof(
    step(10, "borrow"),
    step(5, "release"),
    step(2, "fail"),
    step(2, "interrupt"),
    step(1, "kill"),
    step(1, "killSilently"),
    step(1, "invalidateAll"),
    step(1, "suspend"),
    step(2, "resume"),
    step(2, "script"),
    step(2, "resize", fc.integer({ min: 1, max: 5 })),
    step(1, "stall", fc.constantFrom(150, 1_200, 3_200)),
    step(3, "wait", fc.constantFrom(1, 100, 600, 3_000))
  ),
  { minLength: 20, maxLength: 60 }
)
const boom = () => {
  throw new Error("boom")
}
const brokenTracer = Tracer.make({ context: (f) => f(), span: boom })
const options = fc.record({
  maxSize: fc.integer({ min: 1, max: 4 }),
  minSize: fc.constantFrom(0, 1, undefined),
  maxWait: fc.constantFrom(undefined, 0, 3),
  maxUses: fc.constantFrom(undefined, 2),
  validateAfter: fc.constantFrom(undefined, 0),
  maxLifetime: fc.constantFrom(undefined, 2_000),
  idleTimeout: fc.constantFrom(undefined, 500),
  resets: fc.boolean(),
  isPermanent: fc.constantFrom(undefined, boom)
})
const LANES = { web: { reserve: 1 }, reports: { max: 2 }, both: { reserve: 1, max: 1 } }
const NAMES = ["", "tenant-1", "tenant-2", ...Object.keys(LANES), "reports"]
const withLanes = options.map((it) => ({ ...it, maxSize: it.maxSize + 2, lanes: LANES }))
const faults = ["connect", "ping", "reset"].flatMap((name) =>
  [TestDriver.fail(), TestDriver.delay(300), TestDriver.crash, TestDriver.hang, ...oddValues.map(Effect.fail)].map(
    (behaviour) => [name, behaviour]
  )
)

const play = (options, steps) =>
  Effect.gen(function* () {
    const scope = yield* Scope.make()
    const { stall, stallable } = yield* stallableClock
    const { pool, driver } = yield* stallable(Scope.extend(fakePool(options), scope))
    const callers = []
    const violations = []
    const live = () => callers.filter(({ over }) => !over)
    const pick = (items, index) => items[index % items.length]
    let [allowed, claimed, admitted] = [options.maxSize, 0, 0]

    /** One in five borrows again the moment that it has released, and one in five inside its loan. */
    const borrow = (index) =>
      Effect.gen(function* () {
        const lane = options.lanes ? pick(NAMES, index + callers.length) : ""
        const attempt = (inside) =>
          Effect.withFiberRuntime((fiber) => {
            const caller = { fiber, lane, ending: Effect.void, gate: Effect.unsafeMakeLatch() }
            const body = (connection) => {
              if (!connection.isOpen) violations.push("lent a closed connection")
              if (callers.some((other) => other.holds === connection)) violations.push("lent twice")
              caller.holds = caller.got = connection
              if (index === 7) return ((caller.holds = undefined), boom())
              return caller.gate.await.pipe(
                Effect.andThen(() => Effect.zipRight(inside, caller.ending)),
                Effect.ensuring(Effect.sync(() => (caller.holds = undefined)))
              )
            }
            const waitTimeout = index % 3 === 0 ? 200 * index : undefined
            const loan =
              index % 4 === 1 ? Effect.scoped(Effect.flatMap(pool.get, body)) : pool.use(body, { waitTimeout })
            callers.push(caller)
            return Effect.onExit(loan, (exit) =>
              Effect.sync(() => {
                caller.over = true
                if (Exit.isFailure(exit) && Cause.isDie(exit.cause) && index !== 7)
                  violations.push(Cause.pretty(exit.cause))
              })
            )
          })
        const once = attempt(index % 5 === 3 ? attempt(Effect.void) : Effect.void)
        const work = index % 5 === 4 ? Effect.zipRight(Effect.ignore(once), once) : once
        const traced = Effect.withTracer(
          Effect.withParentSpan(work, Tracer.externalSpan({ spanId: "a", traceId: "b" })),
          brokenTracer
        )
        yield* Effect.fork(ConnectionPool.withLane(index % 2 ? work : traced, lane))
      })
    const end = (ending) => (index) => {
      const caller = pick(
        live().filter(({ holds }) => holds),
        index
      )
      return caller ? ((caller.ending = ending), caller.gate.open) : Effect.void
    }
    const harm = (how) => (index) =>
      Effect.flatMap(
        driver.connections,
        (all) =>
          pick(
            all.filter(({ isOpen }) => isOpen),
            index
          )?.[how] ?? Effect.void
      )
    const actions = {
      borrow,
      release: end(Effect.void),
      fail: end(Effect.fail("failed")),
      interrupt: (index) => (live().length > 0 ? Fiber.interrupt(pick(live(), index).fiber) : Effect.void),
      kill: harm("kill"),
      killSilently: harm("killSilently"),
      invalidateAll: () => pool.invalidateAll,
      suspend: () => pool.suspend,
      resume: () => pool.resume,
      script: (index) => driver.next(...pick(faults, index)),
      resize: (maxSize) => pool.resize({ maxSize: maxSize + (options.lanes ? 2 : 0) }),
      stall,
      wait: advance
    }

    for (const [kind, argument] of steps) {
      yield* Effect.zipRight(actions[kind](argument), settle)
      const [stats, counts] = [yield* pool.stats, yield* driver.counts]
      const slots = stats.total + stats.connecting + stats.closing
      // After a resize the surplus may only shrink.
      expect(slots).toBeLessThanOrEqual(Math.max(allowed, stats.maxSize))
      allowed = slots
      expect(counts.open).toBe(stats.total)
      const waiting = live().filter(({ got }) => !got)
      expect(stats.pending).toBe(waiting.length)
      expect(stats.active).toBe(callers.filter(({ holds }) => holds?.isOpen).length)
      for (const waiter of waiting)
        expect(callers.slice(callers.indexOf(waiter)).filter(({ got, lane }) => got && lane === waiter.lane)).toEqual(
          []
        )
      const lent = (name) => callers.filter(({ holds, lane }) => holds?.isOpen && lane === name).length
      const limits = Object.entries(options.lanes ?? {})
      const unused = limits.reduce((sum, [name, { reserve = 0 }]) => sum + Math.max(0, reserve - lent(name)), 0)
      for (const [name, { max = Infinity }] of limits) expect(lent(name)).toBeLessThanOrEqual(max)
      // Nobody takes a reserve, though a resize may leave too little for it.
      expect(stats.active + unused).toBeLessThanOrEqual(Math.max(claimed, stats.maxSize))
      claimed = stats.active + unused
      const mayBeServed = ({ lane }) => {
        const { reserve = 0, max = Infinity } = options.lanes?.[lane] ?? {}
        return lent(lane) < max && (lent(lane) < reserve || stats.active + unused < stats.maxSize)
      }
      // An idle connection beside a waiter is one that needs a ping, when enough others are being checked already.
      const isIdle = stats.idle > 0 && !stats.suspended
      if (isIdle && !options.lanes) expect(stats.pending).toBeLessThanOrEqual(stats.checking)
      if (isIdle && stats.checking + stats.closing === 0) expect(waiting.filter(mayBeServed)).toEqual([])
      if (options.maxWait !== undefined && !options.lanes)
        expect(live().length).toBeLessThanOrEqual(Math.max(admitted, stats.maxSize + options.maxWait))
      admitted = live().length
      expect(violations).toEqual([])
    }

    yield* Fiber.interruptAll(callers.map(({ fiber }) => fiber))
    yield* Scope.close(scope, Exit.void)
    const counts = yield* driver.counts
    expect(counts.closed).toBe(counts.opened)
    expect((yield* driver.connections).filter(({ isOpen }) => isOpen)).toEqual([])
  }).pipe(seeded("model"), (effect) => withLogger(effect, () => {}), onTestClock, Effect.runPromise)

it("keeps its invariants under random borrows, releases, interrupts, faults, resizes, clock steps and stalls", () =>
  fc.assert(fc.asyncProperty(options, steps, play), { seed: 20261230, numRuns: 200 }))

it("keeps them with lanes, each in order and within its limits, and leaves no connection idle that a waiter may use", () =>
  fc.assert(fc.asyncProperty(withLanes, steps, play), { seed: 20270101, numRuns: 200 }))
