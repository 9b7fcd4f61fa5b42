import fc from "fast-check"
import { describe, expect, it } from "@effect/vitest"
import { Effect, Exit, Fiber, onTestClock, Scope, seeded, TestClock, withLogger } from "#support/effect"
import { ConnectionPool } from "effect-connection-pool"
import { TestDriver } from "effect-connection-pool/testing"
import { readSettings } from "../../src/options/settings.js"
import { makeBackground } from "../../src/pool/Background.js"
import { genericKind } from "../../src/pool/ConnectionKind.js"
import { startPool } from "../../src/pool/startPool.js"
import { advance, borrowId, failureOf, failuresOf, fakePool, hold, settle } from "../support/fakePool.js"
import { here, withLogs } from "../support/logs.js"

const poolsOn = (maxSize, names, options, behaviours) =>
  Effect.gen(function* () {
    const budget = yield* ConnectionPool.makeBudget({ maxSize })
    const all = yield* Effect.forEach(names, (name) => fakePool({ budget, name, ...options }, behaviours))
    const counts = (field) => Effect.forEach(all, ({ driver }) => Effect.map(driver.counts, (it) => it[field]))
    return { budget, pools: all.map(({ pool }) => pool), drivers: all.map(({ driver }) => driver), counts }
  })

/** Callers that borrow for `millis`, rest for `pause`, and come again. Gives the tally of their loans. */
const load = (pool, callers, millis, pause = 0) =>
  Effect.gen(function* () {
    const tally = { served: 0, failed: 0 }
    const once = Effect.map(Effect.exit(pool.use(() => Effect.sleep(millis))), (exit) =>
      Exit.isSuccess(exit) ? tally.served++ : tally.failed++
    )
    const caller = Effect.forever(pause ? Effect.andThen(once, Effect.sleep(pause)) : once)
    for (let count = 0; count < callers; count++) yield* Effect.forkScoped(caller)
    return tally
  })

it.scoped("pools connect on demand, and the longest-idle connection of another makes room", () =>
  Effect.gen(function* () {
    const { budget, pools, counts } = yield* poolsOn(2, ["a", "b", "c"])
    expect(yield* counts("opened")).toEqual([0, 0, 0])
    for (const index of [0, 1, 0, 2]) yield* borrowId(pools[index])
    expect([yield* counts("open"), yield* budget.stats]).toEqual([[1, 0, 1], { open: 2, waiting: 0 }])
  })
)

it.scoped("a connection that is closing still counts", () =>
  Effect.gen(function* () {
    const { pools, counts } = yield* poolsOn(1, ["a", "b"], {}, { close: TestDriver.delay(300) })
    yield* borrowId(pools[0])
    const second = yield* hold(pools[1])
    yield* advance(299)
    expect(yield* counts("opened")).toEqual([1, 0])
    yield* advance(1)
    expect(second.connection).toBeDefined()
    yield* second.release
    yield* Effect.forkScoped(pools[1].invalidateAll)
    yield* advance(300)
  })
)

it.scoped("a busy tenant does not starve the others, and takes back what they leave", () =>
  Effect.gen(function* () {
    const { pools, counts } = yield* poolsOn(4, ["busy", "quiet"], { closeTimeout: 0 })
    const busy = yield* load(pools[0], 30, 10)
    yield* advance(100)
    const quiet = yield* hold(pools[1])
    yield* advance(10)
    expect([quiet.connection !== undefined, yield* counts("open")]).toEqual([true, [3, 1]])
    yield* quiet.release
    yield* advance(60)
    expect([yield* counts("open"), busy.failed]).toEqual([[4, 0], 0])
  })
)

for (const [maxSize, callers, pause] of [
  [4, 8, 0],
  [3, 8, 0],
  [4, 3, 10],
  [1, 4, 0],
  [1, 1, 0],
  [1, 1, 10]
]) {
  it.scoped(`two busy tenants on ${maxSize} seldom reconnect: ${callers} callers each, pausing ${pause} ms`, () =>
    Effect.gen(function* () {
      const { pools, counts } = yield* poolsOn(
        maxSize,
        ["a", "b"],
        { closeTimeout: 0 },
        { connect: TestDriver.delay(3) }
      )
      const tallies = yield* Effect.forEach(pools, (pool) => load(pool, callers, 10, pause))
      yield* advance(2_000)
      for (const { served, failed } of tallies) expect([served > 40, failed]).toEqual([true, 0])
      for (const opened of yield* counts("opened")) expect(opened).toBeLessThanOrEqual(6)
    })
  )
}

it.scoped("twenty times as many busy tenants as permits all get their turn in time", () =>
  Effect.gen(function* () {
    const names = Array.from({ length: 40 }, (_, index) => `tenant-${index}`)
    const { pools } = yield* poolsOn(2, names, { closeTimeout: 0 })
    const tallies = yield* Effect.forEach(pools, (pool) => load(pool, 2, 10))
    yield* advance(4_000)
    expect(tallies.filter(({ served, failed }) => served === 0 || failed > 0)).toEqual([])
  })
)

it.scoped("a timeout says that the budget ran out, and which pools and lines hold it", () =>
  Effect.gen(function* () {
    const { pools } = yield* poolsOn(2, ["reports", "shop"], { closeTimeout: 0 })
    const line = here(1)
    for (let count = 0; count < 2; count++) yield* Effect.forkScoped(pools[0].use(() => Effect.never))
    yield* settle
    const waiter = yield* Effect.fork(borrowId(pools[1]))
    yield* advance(2_000)
    expect((yield* pools[1].stats).ready).toBe(true)
    yield* advance(1_000)
    const { message, diagnosis } = yield* failureOf(waiter)
    expect(message).toMatch(/\[budget-spent\] The budget of 2 connections has run out. Pool "reports" has 2, 2 at /)
    expect(diagnosis.spenders).toMatchObject([{ pool: "reports", holders: [{ site: expect.stringContaining(line) }] }])
  })
)

it.scoped("a tenant whose connects hang keeps one permit at most from the others", () =>
  Effect.gen(function* () {
    const { pools, drivers } = yield* poolsOn(3, ["dead", "b", "c"], { waitTimeout: 9_000, closeTimeout: 0 })
    yield* drivers[0].next("connect", TestDriver.hang, TestDriver.hang, TestDriver.hang)
    yield* Effect.forkScoped(Effect.exit(borrowId(pools[0])))
    for (let count = 0; count < 3; count++) yield* advance(1_000)
    const holders = [yield* hold(pools[1]), yield* hold(pools[2])]
    expect(holders.map(({ connection }) => connection !== undefined)).toEqual([true, true])
  })
)

describe("on a budget for which some tenant always waits", () => {
  const pass = (seconds) => Effect.replicateEffect(advance(100), 10 * seconds)
  /** Like a database's pool, it knows that its server has not said a word. */
  const unanswered = (budget) =>
    Effect.gen(function* () {
      const driver = yield* TestDriver.make()
      const kind = { ...genericKind(driver.lifecycle), isAnswered: () => false }
      const settings = readSettings({ budget, closeTimeout: 0 })
      return { driver, pool: (yield* startPool(settings, kind, yield* makeBackground("dead"), "dead")).pool }
    })
  const withDead = (count) =>
    Effect.gen(function* () {
      const names = Array.from({ length: 10 }, (_, index) => `tenant-${index}`)
      const { budget, pools } = yield* poolsOn(4, names, { closeTimeout: 0 })
      const healthy = yield* Effect.forEach(pools, (pool) => load(pool, 1, 100))
      const dead = yield* Effect.replicateEffect(unanswered(budget), count)
      for (const { driver } of dead) yield* driver.always("connect", TestDriver.hang)
      const tallies = yield* Effect.forEach(dead, ({ pool }) => load(pool, 1, 100))
      return { budget, healthy, dead, tallies }
    })
  const sum = (tallies, field) => tallies.reduce((all, tally) => all + tally[field], 0)

  it.scoped.each([0, 12])("one connect that gets no answer makes no caller time out, beside %i dead tenants", (count) =>
    Effect.gen(function* () {
      const { budget } = yield* withDead(count)
      yield* pass(count)
      const { pool, driver } = yield* unanswered(budget)
      yield* driver.next("connect", TestDriver.hang)
      const caller = yield* Effect.fork(borrowId(pool))
      yield* pass(3)
      expect(yield* failuresOf([caller])).toEqual([])
    })
  )

  it.scoped("a tenant whose server is back after a few seconds is served within a few more", () =>
    Effect.gen(function* () {
      const { dead, tallies } = yield* withDead(1)
      yield* Effect.all([pass(6), dead[0].driver.always("connect", TestDriver.succeed), pass(5)])
      expect(tallies[0].served).toBeGreaterThan(0)
    })
  )

  it.scoped("tenants that share an outage come back together", () =>
    Effect.gen(function* () {
      const { dead, tallies } = yield* withDead(12)
      yield* pass(15)
      for (const { driver } of dead) yield* driver.always("connect", TestDriver.succeed)
      yield* pass(5)
      expect(tallies.filter(({ served }) => served === 0)).toEqual([])
    })
  )

  it.scoped("one tenant's return does not let the dead ones take it over", () =>
    Effect.gen(function* () {
      const { healthy, dead, tallies } = yield* withDead(25)
      yield* pass(20)
      yield* dead[0].driver.always("connect", TestDriver.succeed)
      const failed = sum(healthy, "failed")
      yield* pass(35)
      expect([tallies[0].served > 0, sum(healthy, "failed")]).toEqual([true, failed])
    })
  )

  it.scoped("tenants whose connects hang leave most of it to one busy tenant", () =>
    Effect.gen(function* () {
      const { budget, pools } = yield* poolsOn(10, ["busy"], { closeTimeout: 0 })
      const tally = yield* load(pools[0], 20, 100)
      for (const { pool, driver } of yield* Effect.replicateEffect(unanswered(budget), 8)) {
        yield* driver.always("connect", TestDriver.hang)
        yield* load(pool, 1, 100)
      }
      yield* pass(10)
      const before = tally.served
      yield* pass(20)
      // Ten permits have room for 2,000 loans in that time.
      expect(tally.served - before).toBeGreaterThan(1_600)
    })
  )

  it.scoped("tenants whose connects hang do not keep taking the idle connections of light tenants", () =>
    Effect.gen(function* () {
      const { budget, pools, counts } = yield* poolsOn(4, ["a", "b", "c", "d"], { closeTimeout: 0 })
      for (const pool of pools) yield* load(pool, 1, 0, 300)
      const dead = yield* Effect.replicateEffect(unanswered(budget), 10)
      for (const { pool, driver } of dead) {
        yield* driver.always("connect", TestDriver.hang)
        yield* load(pool, 1, 100)
      }
      yield* pass(15)
      const open = yield* Effect.replicateEffect(Effect.andThen(advance(100), counts("open")), 200)
      expect(open.flat().reduce((all, count) => all + count) / open.length).toBeGreaterThan(2.5)
    })
  )

  it.scoped("a dozen tenants whose connects hang leave most of it to the others", () =>
    Effect.gen(function* () {
      const { healthy } = yield* withDead(12)
      // Each is tried twice, since nothing tells it from a healthy one before.
      yield* pass(10)
      const before = { served: sum(healthy, "served"), failed: sum(healthy, "failed") }
      yield* pass(20)
      expect(sum(healthy, "failed")).toBe(before.failed)
      // Four permits have room for 800 loans in that time.
      expect(sum(healthy, "served") - before.served).toBeGreaterThan(550)
    })
  )
})

it.scoped("a connection that is slow to close is not waited for while others are idle", () =>
  Effect.gen(function* () {
    const { pools, drivers } = yield* poolsOn(2, ["slow", "b", "c"])
    yield* drivers[0].next("close", TestDriver.delay(900))
    for (const pool of pools.slice(0, 2)) yield* borrowId(pool)
    const third = yield* hold(pools[2])
    yield* advance(250)
    expect(third.connection).toBeDefined()
    yield* Effect.andThen(third.release, advance(1_000))
  })
)

it.scoped("a turn is long enough to be worth a slow login", () =>
  Effect.gen(function* () {
    const { pools, counts } = yield* poolsOn(1, ["a", "b"], { closeTimeout: 0 }, { connect: TestDriver.delay(300) })
    const tallies = yield* Effect.forEach(pools, (pool) => load(pool, 2, 50))
    yield* advance(5_000)
    for (const [index, opened] of (yield* counts("opened")).entries()) {
      expect([tallies[index].served > 10 * opened, tallies[index].failed]).toEqual([true, 0])
    }
  })
)

it.scoped("failFast finds room for its connection, and a bad budget is refused", () =>
  Effect.gen(function* () {
    const { budget, pools, counts } = yield* poolsOn(1, ["a"])
    yield* borrowId(pools[0])
    const { pool } = yield* fakePool({ budget, failFast: true })
    expect([(yield* pool.stats).total, yield* counts("open")]).toEqual([1, [0]])
    expect((yield* Effect.flip(fakePool({ budget: { maxSize: 3 } }))).message).toContain("budget is not a budget")
    for (const maxSize of [0, undefined]) {
      expect((yield* Effect.flip(ConnectionPool.makeBudget({ maxSize }))).option).toBe("maxSize")
    }
  })
)

it.scoped("a pool whose last connection has gone runs no timer", () =>
  Effect.gen(function* () {
    const { pools } = yield* poolsOn(1, ["a"], { idleTimeout: 1_000 })
    const clock = yield* Effect.clock
    let sleeping = 0
    const counting = Object.create(clock, {
      sleep: {
        value: (time) =>
          Effect.acquireUseRelease(
            Effect.sync(() => sleeping++),
            () => clock.sleep(time),
            () => Effect.sync(() => sleeping--)
          )
      }
    })
    const budget = yield* ConnectionPool.makeBudget({ maxSize: 1 })
    const { pool } = yield* Effect.withClock(fakePool({ budget, idleTimeout: 1_000 }), counting)
    for (const each of [pool, pools[0], pool]) {
      yield* Effect.andThen(borrowId(each), settle)
      expect(sleeping > 0).toBe(each === pool)
      yield* advance(1_000)
      expect(sleeping).toBe(0)
    }
  })
)

describe("a floor", () => {
  const twoOn = (maxSize, web, jobs = {}) =>
    Effect.gen(function* () {
      const budget = yield* ConnectionPool.makeBudget({ maxSize })
      const open = (name, options) =>
        Effect.map(fakePool({ budget, name, closeTimeout: 0, ...options }), ({ pool }) => pool)
      return [yield* open("web", web), yield* open("jobs", jobs)]
    })
  const served = (pool, count, lane = "") =>
    Effect.map(
      Effect.replicateEffect(ConnectionPool.withLane(hold(pool), lane), count),
      (holders) => holders.filter(({ connection }) => connection).length
    )

  it.scoped("of minSize is not taken by another pool, even while its connections are being replaced", () =>
    Effect.gen(function* () {
      const [web, jobs] = yield* twoOn(5, { minSize: 2 })
      expect(yield* served(jobs, 10)).toBe(3)
      yield* Effect.zipRight(web.invalidateAll, advance(2_000))
      expect([(yield* jobs.stats).total, yield* served(web, 3)]).toEqual([3, 2])
    })
  )

  it.scoped("that is raised later is filled from the other pool's next releases", () =>
    Effect.gen(function* () {
      const [web, jobs] = yield* twoOn(4, {})
      const tally = yield* load(jobs, 10, 10)
      yield* Effect.all([advance(100), web.resize({ minSize: 3 }), advance(100)])
      expect([(yield* web.stats).idle, (yield* jobs.stats).total, tally.failed]).toEqual([3, 1, 0])
    })
  )

  it.scoped("keeps a lane's reserve from other pools, and from other lanes when the budget is what they lack", () =>
    Effect.gen(function* () {
      const [web, jobs] = yield* twoOn(6, { lanes: { checkout: { reserve: 2 } } })
      expect([yield* served(web, 1, "reports"), yield* served(jobs, 6)]).toEqual([1, 3])
      yield* advance(500)
      expect([yield* served(web, 3, "reports"), yield* served(web, 3, "checkout")]).toEqual([0, 2])
      const refusal = yield* Effect.flip(twoOn(2, { lanes: { checkout: { reserve: 2 } } }))
      expect(refusal.message).toContain("its budget has room for 2")
    })
  )

  it.scoped("is not kept when the floors do not all fit, which is warned of", () =>
    withLogs(function* (logs) {
      const [web, jobs] = yield* twoOn(3, { minSize: 3 }, { minSize: 3 })
      expect([yield* served(jobs, 3), (yield* web.stats).total]).toEqual([3, 0])
      expect(logs).toEqual([expect.stringContaining("too few for the minSize and reserves")])
    })
  )

  it.scoped("never leaves work outside the reserves without a connection", () =>
    Effect.gen(function* () {
      const lanes = { vip: { reserve: 2 } }
      const [web, jobs] = yield* twoOn(5, { minSize: 2, lanes })
      expect([yield* served(jobs, 5), yield* served(web, 1)]).toEqual([2, 1])
      const { pools } = yield* poolsOn(6, ["a", "b", "c", "d", "e"], { lanes })
      const each = yield* Effect.fork(Effect.forEach(pools, (pool) => borrowId(pool)))
      yield* advance(500)
      expect(yield* Fiber.join(each)).toHaveLength(5)
    })
  )

  const across = (outer, inner) => outer.use(() => Effect.delay(borrowId(inner), 10))

  it.scoped("that is idle, or is raised later, hides no deadlock", () =>
    Effect.gen(function* () {
      const [web, jobs] = yield* twoOn(4, { lanes: { vip: { reserve: 1 } } })
      const fibers = yield* Effect.replicateEffect(Effect.fork(across(web, jobs)), 3)
      yield* Effect.zipRight(advance(10), advance(100))
      expect(yield* failuresOf(fibers)).toMatchObject([{ _tag: "DeadlockError" }])

      const { pools } = yield* poolsOn(3, ["outer", "inner", "third"], { closeTimeout: 0 })
      yield* Effect.replicateEffect(hold(pools[2]), 2)
      const nested = yield* Effect.fork(across(pools[0], pools[1]))
      yield* Effect.zipRight(advance(10), pools[2].resize({ minSize: 2 }))
      expect((yield* failureOf(nested))._tag).toBe("DeadlockError")
    })
  )

  it.scoped("for a reserve does not have two pools take a freed permit from each other", () =>
    Effect.gen(function* () {
      const budget = yield* ConnectionPool.makeBudget({ maxSize: 5 })
      let connects = 0
      const acquire = Effect.acquireRelease(
        Effect.sync(() => connects++),
        () => Effect.sleep(5)
      ).pipe(Effect.tap(() => Effect.sleep(5)))
      const lanes = { vip: { reserve: 1 } }
      const make = (lanes) => ConnectionPool.make({ acquire, budget, lanes, closeTimeout: 0 })
      const [a, b, c] = yield* Effect.forEach([lanes, lanes, undefined], make)
      const pass = (millis) => Effect.replicateEffect(advance(5), millis / 5)
      const use = (pool, millis) => Effect.forkScoped(pool.use(() => Effect.sleep(millis)))
      yield* Effect.all([use(a, 800), use(b, 800), use(c, 200), pass(100)])
      const late = yield* Effect.all([use(a, 10), use(b, 10)])
      yield* pass(800)
      yield* Fiber.joinAll(late)
      expect(connects).toBe(7)
      yield* Effect.zipRight(Effect.all([a.invalidateAll, b.invalidateAll, c.invalidateAll]), pass(50))
    })
  )

  it.scoped("or else an error at once ends the deadlock of loans that need two pools of a spent budget", () =>
    Effect.gen(function* () {
      for (const crosses of [false, true]) {
        const [web, jobs] = yield* twoOn(2, {})
        const first = yield* Effect.zipLeft(Effect.fork(across(web, jobs)), settle)
        const second = yield* Effect.fork(crosses ? across(jobs, web) : across(web, jobs))
        yield* Effect.zipRight(advance(10), advance(60))
        const message = expect.stringMatching(
          /every connection that its budget allows is held.*raise this one.s minSize/
        )
        expect(yield* failuresOf([first, second])).toMatchObject([{ _tag: "DeadlockError", message }])
      }
      const [web, jobs] = yield* twoOn(3, {}, { minSize: 1 })
      const all = yield* Effect.fork(Effect.replicateEffect(across(web, jobs), 6, { concurrency: 6 }))
      yield* advance(100)
      expect(yield* Fiber.join(all)).toHaveLength(6)
    })
  )
})

const step = (weight, kind) => ({ weight, arbitrary: fc.tuple(fc.constant(kind), fc.nat(3), fc.nat(20)) })
const weights = { borrow: 10, release: 7, interrupt: 2, kill: 1, fault: 2, resize: 1, suspend: 1, close: 1, wait: 4 }
const steps = fc.array(fc.oneof(...Object.entries(weights).map(([kind, weight]) => step(weight, kind))), {
  minLength: 20,
  maxLength: 60
})
const faults = ["connect", "ping", "reset", "close"].flatMap((name) =>
  [TestDriver.delay(300), ...(name === "close" ? [] : [TestDriver.fail(), TestDriver.hang])].map((how) => [name, how])
)

const play = (maxSize, resets, steps) =>
  Effect.gen(function* () {
    const budget = yield* ConnectionPool.makeBudget({ maxSize })
    const open = (minSize) =>
      Effect.gen(function* () {
        const scope = yield* Scope.make()
        const options = { budget, maxSize: 3, minSize, failFast: false, resets, closeTimeout: 0, waitTimeout: Infinity }
        return { ...(yield* Scope.extend(fakePool(options), scope)), scope, callers: [] }
      })
    const tenants = yield* Effect.forEach([0, 0, 0, 1], open)
    const pick = (items, index) => items[index % items.length]
    const close = ({ scope }) => Effect.fork(Scope.close(scope, Exit.void))
    const actions = {
      borrow: ({ pool, callers }) =>
        Effect.gen(function* () {
          const caller = { gate: Effect.unsafeMakeLatch() }
          const loan = pool.use(() => ((caller.isServed = true), caller.gate.await))
          caller.fiber = yield* Effect.fork(
            Effect.ensuring(
              loan,
              Effect.sync(() => (caller.isOver = true))
            )
          )
          callers.push(caller)
        }),
      release: ({ callers }, index) =>
        pick(
          callers.filter((it) => it.isServed && !it.isOver),
          index
        )?.gate.open,
      interrupt: ({ callers }, index) => callers[0] && Fiber.interrupt(pick(callers, index).fiber),
      kill: ({ driver }, index) => Effect.flatMap(driver.connections, (all) => pick(all, index)?.kill ?? Effect.void),
      fault: ({ driver }, index) => driver.next(...pick(faults, index)),
      resize: ({ pool }, index) => pool.resize({ maxSize: 1 + (index % 4) }),
      suspend: ({ pool }, index) => (index % 2 ? pool.suspend : pool.resume),
      close: (tenant, index) => (index < 5 ? close(tenant) : undefined),
      wait: (_, index) => advance(pick([1, 60, 300, 1_500], index))
    }

    for (const [kind, tenant, index] of steps) {
      yield* Effect.zipRight(actions[kind](tenants[tenant], index) ?? Effect.void, settle)
      const all = yield* Effect.forEach(tenants, ({ pool }) => pool.stats)
      const counts = yield* Effect.forEach(tenants, ({ driver }) => driver.counts)
      const { open, waiting } = yield* budget.stats
      expect(all.reduce((sum, stats) => sum + stats.total + stats.connecting + stats.closing, 0)).toBe(open)
      expect(
        Math.max(
          open,
          counts.reduce((sum, it) => sum + it.open, 0)
        )
      ).toBeLessThanOrEqual(maxSize)
      // A permit is left unused only for the floor of the last pool.
      const { total, connecting, closing } = all.at(-1)
      if (waiting > 0) expect(open).toBeGreaterThanOrEqual(maxSize - (total + connecting + closing === 0 ? 1 : 0))
    }

    // With no deadline to rescue them, all who still wait are served once the holders let go.
    const callers = tenants.flatMap((tenant) => tenant.callers)
    yield* Effect.all([...tenants.map(({ pool }) => pool.resume), ...callers.map(({ gate }) => gate.open)])
    for (let round = 0; round < 100 && callers.some(({ isOver }) => !isOver); round++) yield* advance(1_000)
    expect(callers.filter(({ isOver }) => !isOver)).toEqual([])
    yield* Effect.forEach(tenants, close)
    for (let count = 0; count < 3; count++) yield* Effect.andThen(settle, TestClock.adjust(1_000))
    expect(yield* Effect.andThen(settle, budget.stats)).toEqual({ open: 0, waiting: 0 })
  }).pipe(seeded("budget"), (effect) => withLogger(effect, () => {}), onTestClock, Effect.runPromise)

it("never exceeds its budget, loses a permit or strands a caller, under random borrows, faults and closes", () =>
  fc.assert(fc.asyncProperty(fc.integer({ min: 1, max: 4 }), fc.boolean(), steps, play), {
    seed: 20261231,
    numRuns: 120
  }))
