// Verdicts and history, over whole timelines.
import { describe, expect, it } from "@effect/vitest"
import { Effect, Exit, Fiber, Scope } from "#support/effect"
import { advance, borrowId, fakePool, hold, settle, stallableClock } from "../support/fakePool.js"
import { here, withLogs } from "../support/logs.js"

const start = (count, effect) => Effect.replicateEffect(Effect.forkScoped(Effect.exit(effect)), count)
const workers = (count, effect) => start(count, Effect.forever(Effect.andThen(Effect.exit(effect), Effect.sleep(1))))
/** A diagnosis after each step. */
const watch = (pool, steps, millis) => Effect.replicateEffect(Effect.andThen(advance(millis), pool.diagnose), steps)
const verdictsOf = (readings) => [...new Set(readings.map(({ verdict }) => verdict))]
const adviceOf = (readings) => readings.map(({ message, sizing }) => `${message} ${sizing.advice}`).join("\n")
const sum = (samples, field) => samples.reduce((total, sample) => total + sample[field], 0)

describe("verdicts", () => {
  it.effect("bursts that time out are never healthy in between, and name their line", () =>
    withLogs(function* (logs) {
      const { pool } = yield* fakePool({ name: "shop", maxSize: 4, waitTimeout: 200 })
      const line = here(1)
      const request = pool.use(() => Effect.sleep(300))
      const bursts = yield* Effect.fork(
        Effect.replicateEffect(Effect.andThen(start(12, request), Effect.sleep(2_300)), 13)
      )
      const readings = yield* watch(pool, 30, 1_000)
      expect(verdictsOf(readings)).toEqual(["held-long"])
      for (const { message, holders } of readings)
        expect([message, holders[0].site]).toEqual(Array(2).fill(expect.stringContaining(line)))
      expect(readings[0].message).toMatch(/^Callers are being turned away. In incident 1, 8 timed out.*800 ms ago/)
      expect(readings[1]).toMatchObject({
        recovering: true,
        message: expect.stringMatching(/^Recovering: nobody waits/)
      })

      yield* Fiber.join(bursts)
      expect(verdictsOf(yield* watch(pool, 12, 1_000))).toEqual(["held-long", "healthy"])
      const { incidents, samples } = yield* pool.history
      expect(incidents).toMatchObject([
        { startedAt: 0, endedAt: 27_800, verdict: "held-long", timeouts: 104, refusals: 0 }
      ])
      expect([incidents[0].holders[0].site, sum(samples, "timeouts")]).toEqual([expect.stringContaining(line), 104])
      expect(logs.filter((log) => /incident/i.test(log))).toEqual([
        expect.stringMatching(/^WARN Pool "shop" had no connection.* Incident 1 begins.$/),
        'INFO Incident 1 of pool "shop" has ended. [held-long] It lasted 27.8 s; 104 timed out, 0 were refused and 0 gave up.'
      ])
    })
  )

  it.scoped("callers that give up by themselves count as turned away", () =>
    Effect.gen(function* () {
      const { pool } = yield* fakePool({ maxSize: 1, closeTimeout: 0 })
      yield* hold(pool)
      const impatient = Effect.andThen(start(1, Effect.timeout(borrowId(pool), 800)), watch(pool, 1, 900))
      expect(verdictsOf((yield* Effect.replicateEffect(impatient, 8)).flat())).toEqual(["held-long"])
      expect((yield* pool.history).incidents).toMatchObject([{ startedAt: 0, timeouts: 0, abandoned: 8 }])
    })
  )

  it.scoped("a deadlock is an incident of nesting", () =>
    Effect.gen(function* () {
      const { pool } = yield* fakePool({ maxSize: 1 })
      const nested = pool.use(() => borrowId(pool))
      yield* Effect.andThen(start(1, nested), advance(1_000))
      expect((yield* pool.history).incidents).toMatchObject([{ verdict: "nested-acquire" }])
    })
  )

  it.scoped("a closed pool says so, and ends its incident", () =>
    Effect.gen(function* () {
      const scope = yield* Scope.make()
      const { pool } = yield* Scope.extend(fakePool({ maxSize: 1, maxWait: 0 }), scope)
      yield* pool.use(() => Effect.flip(borrowId(pool)))
      yield* Scope.close(scope, Exit.void)
      expect([(yield* pool.diagnose).verdict, (yield* pool.history).incidents[0].endedAt]).toEqual(["closed", 0])
    })
  )

  it.scoped("a leak gets no advice to grow at any time, and no other line is blamed for it afterwards", () =>
    Effect.gen(function* () {
      const { pool } = yield* fakePool({ maxSize: 4, leakTimeout: 3_000, waitTimeout: 500, closeTimeout: 0 })
      yield* workers(
        12,
        pool.use(() => Effect.sleep(20))
      )
      expect(adviceOf(yield* watch(pool, 2, 200))).toContain("raise maxSize")
      const line = here(1)
      const leak = pool.use(() => Effect.never)
      const leaks = yield* start(4, leak)
      yield* advance(150)
      const during = yield* watch(pool, 45, 100)
      expect([verdictsOf(during).slice(-2), adviceOf(during)]).toEqual([
        ["held-long", "leak"],
        expect.not.stringMatching(/raise|need \d/)
      ])
      yield* Fiber.interruptAll(leaks)
      const after = yield* watch(pool, 12, 250)
      expect(verdictsOf(after)).toEqual(["undersized"])
      for (const { sizing } of after) expect(sizing.meanHoldMillis).toBeLessThanOrEqual(20)
      expect((yield* pool.history).incidents).toMatchObject([
        { verdict: "leak", holders: [{ site: expect.stringContaining(line) }] }
      ])
    })
  )

  it.scoped("loans that have only just begun give no advice, unless their line has a past", () =>
    Effect.gen(function* () {
      const { pool } = yield* fakePool({ maxSize: 1 })
      yield* start(
        2,
        pool.use(() => Effect.sleep(500))
      )
      yield* start(1, borrowId(pool))
      const [first, , later] = [...(yield* watch(pool, 1, 10)), yield* advance(490), ...(yield* watch(pool, 1, 10))]
      expect([first.verdict, later.verdict]).toEqual(["full", "held-long"])
      expect(later.message).toContain("Its last loan took 500 ms")
      yield* advance(500)
    })
  )

  it.effect("a loan can have a leakTimeout of its own, longer or shorter", () =>
    withLogs(function* (logs) {
      for (const leakTimeout of [20_000, Infinity]) {
        const { pool } = yield* fakePool({ leakTimeout, closeTimeout: 0 })
        yield* hold(pool, { leakTimeout: Infinity })
        expect(verdictsOf(yield* watch(pool, 3, 30_000))).toEqual(["healthy"])
        const brief = yield* hold(pool, { leakTimeout: "1 second" })
        expect((yield* watch(pool, 2, 999)).map(({ verdict }) => verdict)).toEqual(["healthy", "leak"])
        yield* brief.release
      }
      expect(logs.filter((log) => log.includes("Possible leak"))).toEqual(
        Array(2).fill(expect.stringContaining("for 1 s"))
      )
    })
  )

  it.scoped("nested borrows name both lines, and a helper its caller and route", () =>
    Effect.gen(function* () {
      const { pool } = yield* fakePool({ maxSize: 1, closeTimeout: 0 })
      const [helperLine, innerLine, callerLine] = [here(1), here(2), here(3)]
      const helper = (f) => pool.use(f)
      const inner = Effect.timeout(pool.get, "1 minute")
      const outer = helper(() => inner)
      const attributes = { "http.request.method": "GET", "http.route": "/orders/:id" }
      yield* start(1, Effect.withSpan(Effect.withSpan(outer, "load"), "http.server", { attributes }))
      const [{ verdict, message }] = yield* watch(pool, 1, 100)
      expect(verdict).toBe("nested-acquire")
      expect(message).toMatch(
        new RegExp(`${helperLine}.*for GET /orders/:id, called from .*${callerLine}.*another at .*${innerLine}`)
      )
    })
  )

  it.scoped("the few loans of a pool that is short of connections are not blamed", () =>
    Effect.gen(function* () {
      const { pool, driver } = yield* fakePool({ maxSize: 6, minSize: 1, waitTimeout: 500, closeTimeout: 0 })
      yield* driver.always("connect", Effect.never)
      yield* workers(
        8,
        pool.use(() => Effect.sleep(150))
      )
      const readings = yield* watch(pool, 20, 100)
      expect([verdictsOf(readings), adviceOf(readings)]).toEqual([
        ["full", "unreachable"],
        expect.not.stringMatching(/raise|holds/)
      ])
      expect(readings[0].message).toContain("being opened")
      expect((yield* pool.history).incidents).toMatchObject([{ verdict: "unreachable" }])
    })
  )

  it.scoped("a stall of the process is blamed on no line", () =>
    Effect.gen(function* () {
      const { stallable, stall } = yield* stallableClock
      const { pool } = yield* stallable(fakePool({ maxSize: 2 }))
      yield* stallable(
        workers(
          6,
          pool.use(() => Effect.sleep(10))
        )
      )
      yield* Effect.andThen(advance(100), stall(2_500))
      const readings = [yield* pool.diagnose, ...(yield* watch(pool, 6, 35))]
      expect(verdictsOf(readings)).toEqual(["full", "undersized"])
      expect(readings[0].message).toContain("blocks its event loop")
    })
  )

  it.scoped("an outage is one incident, with its own remedy if the server is out of slots", () =>
    Effect.gen(function* () {
      const { pool, driver } = yield* fakePool({ maxSize: 1 })
      yield* driver.always("connect", Effect.fail(Object.assign(new Error("sorry"), { code: "53300" })))
      yield* Effect.andThen(advance(5_000), pool.invalidateAll)
      const readings = yield* watch(pool, 20, 1_000)
      expect([verdictsOf(readings), adviceOf(readings)]).toEqual([
        ["unreachable"],
        expect.not.stringMatching(/credentials|raise/)
      ])
      expect(readings[0].message).toContain("out of connection slots. Lower maxSize")
      yield* driver.always("connect", Effect.void)
      expect(verdictsOf(yield* watch(pool, 12, 1_000))).toEqual(["healthy"])
      const [incident, ...others] = (yield* pool.history).incidents
      expect([incident.verdict, incident.startedAt, Math.ceil(incident.endedAt / 1_000), others]).toEqual([
        "unreachable",
        5_000,
        26,
        []
      ])
    })
  )
})

describe("history", () => {
  it.effect("two causes, one straight after the other, each keep their own line and counts", () =>
    withLogs(function* (logs) {
      const { pool } = yield* fakePool({ maxSize: 2, waitTimeout: 500 })
      const [first, second] = [here(1), here(2)]
      const report = pool.use(() => Effect.sleep(900))
      const upload = pool.use(() => Effect.sleep(700))
      const timeouts = []
      for (const work of [report, upload]) {
        const crowd = yield* workers(work === report ? 20 : 6, work)
        yield* Effect.andThen(watch(pool, 24, 250), Fiber.interruptAll(crowd))
        timeouts.push((yield* pool.stats).timeouts)
      }
      yield* watch(pool, 12, 1_000)
      expect((yield* pool.history).incidents).toMatchObject([
        { id: 1, timeouts: timeouts[0], holders: [{ site: expect.stringContaining(first) }] },
        { id: 2, timeouts: timeouts[1] - timeouts[0], holders: [{ site: expect.stringContaining(second) }] }
      ])
      expect(logs.flatMap((log) => /Incident \d(?: begins| of)/.exec(log) ?? [])).toEqual([
        "Incident 1 begins",
        "Incident 1 of",
        "Incident 2 begins",
        "Incident 2 of"
      ])
    })
  )

  it.effect("a brief second cause has its start logged too", () =>
    withLogs(function* (logs) {
      const { pool } = yield* fakePool({ maxSize: 1, waitTimeout: 500 })
      const report = pool.use(() => Effect.sleep(900))
      const upload = pool.use(() => Effect.sleep(700))
      for (const work of [report, upload]) {
        yield* Effect.forkScoped(Effect.all([Effect.exit(work), Effect.exit(work)], { concurrency: 2 }))
        yield* watch(pool, 8, 250)
      }
      yield* watch(pool, 12, 1_000)
      expect(logs.flatMap((log) => /Incident 2(?: begins| of)/.exec(log) ?? [])).toEqual([
        "Incident 2 begins",
        "Incident 2 of"
      ])
    })
  )

  it.effect("timeouts of another cause, amid mere queueing, are logged under the number that the history has", () =>
    withLogs(function* (logs) {
      const { pool } = yield* fakePool({ maxSize: 2, waitTimeout: 900 })
      const quick = pool.use(() => Effect.sleep(10))
      const steady = yield* workers(6, quick)
      yield* watch(pool, 600, 10)
      const slow = pool.use(() => Effect.sleep(1_500))
      yield* Effect.andThen(start(2, slow), watch(pool, 400, 10))
      yield* Effect.andThen(Fiber.interruptAll(steady), watch(pool, 15, 1_000))
      const ids = (yield* pool.history).incidents.filter(({ timeouts }) => timeouts > 0).map(({ id }) => id)
      expect(ids).toHaveLength(1)
      expect(logs.flatMap((log) => /Incident \d+ (begins|of)/.exec(log)?.[0] ?? [])).toEqual([
        `Incident ${ids[0]} begins`,
        `Incident ${ids[0]} of`
      ])
    })
  )

  it.effect("steady queueing is one incident that is not logged, and a slow loan in it flips no verdict", () =>
    withLogs(function* (logs) {
      const { pool } = yield* fakePool({ maxSize: 3 })
      let loans = 0
      const request = pool.use(() => Effect.sleep(++loans % 200 < 3 && loans > 200 ? 150 : 20))
      const crowd = yield* workers(8, request)
      yield* advance(1_000)
      expect(verdictsOf(yield* watch(pool, 160, 50))).toEqual(["undersized"])
      expect((yield* pool.history).incidents).toMatchObject([
        { verdict: "undersized", startedAt: 0, endedAt: undefined }
      ])
      yield* Fiber.interruptAll(crowd)
      expect(yield* pool.diagnose).toMatchObject({ verdict: "healthy", recovering: true })
      expect([(yield* watch(pool, 12, 1_000)).at(-1).recovering, logs]).toEqual([undefined, []])
    })
  )

  it.scoped("keeps the peaks of samples that it merges", () =>
    Effect.gen(function* () {
      const { pool } = yield* fakePool({ maxSize: 1, waitTimeout: 4_000, heartbeatInterval: Infinity })
      const holder = yield* hold(pool)
      yield* Effect.all([start(7, borrowId(pool)), advance(15_000), holder.release])
      yield* Effect.replicateEffect(Effect.andThen(borrowId(pool), advance(5_000)), 240)
      const [oldest] = (yield* pool.history).samples
      expect(oldest).toMatchObject({
        millis: 60_000,
        longestHoldMillis: 15_000,
        longestWaitMillis: 4_000,
        mostTimeouts: 7
      })
    })
  )

  it.scoped("counts waits that timed out, and loans that are still out", () =>
    Effect.gen(function* () {
      const { pool } = yield* fakePool({ maxSize: 1, waitTimeout: 500, closeTimeout: 0 })
      yield* advance(60_000)
      yield* Effect.all([hold(pool), hold(pool), advance(3_000)])
      expect((yield* pool.history).samples.slice(-5, -1)).toMatchObject([
        { at: 31_000, total: 1, active: 0, meanWaitMillis: undefined, meanHoldMillis: undefined },
        {
          at: 60_000,
          millis: 1_000,
          active: 1,
          pending: 1,
          borrows: 1,
          timeouts: 1,
          meanWaitMillis: 250,
          meanHoldMillis: 1_000
        },
        { at: 61_000, pending: 0, timeouts: 0, meanHoldMillis: 2_000 },
        { at: 62_000, longestHoldMillis: 3_000 }
      ])
    })
  )

  it.scoped("covers three hours with no gap, in a bounded number of samples, and loses no count", () =>
    Effect.gen(function* () {
      const { pool } = yield* fakePool({
        maxSize: 1,
        heartbeatInterval: Infinity,
        maxLifetime: Infinity,
        leakTimeout: Infinity,
        validateAfter: Infinity
      })
      yield* Effect.replicateEffect(Effect.andThen(borrowId(pool), advance(7_000)), 2_000)
      const { samples } = yield* pool.history
      expect(samples.slice(1).filter(({ at }, index) => at !== samples[index].at + samples[index].millis)).toEqual([])
      expect([samples.length < 500, Math.round((14_000_000 - samples[0].at) / 3_600_000)]).toEqual([true, 3])
      expect(sum(samples, "borrows")).toBe(2_000 - Math.ceil(samples[0].at / 7_000))
    })
  )

  it.scoped("keeps the last 50 incidents, and a wait that is served late is one", () =>
    Effect.gen(function* () {
      const { pool } = yield* fakePool({ maxSize: 1, waitTimeout: Infinity })
      for (let round = 0; round < 52; round++) {
        yield* start(
          2,
          pool.use(() => Effect.sleep(2_500))
        )
        yield* Effect.andThen(advance(2_500), advance(17_500))
      }
      const { incidents } = yield* pool.history
      expect([incidents.length, incidents[0]]).toMatchObject([
        50,
        { id: 3, startedAt: 40_000, endedAt: 42_500, verdict: "held-long", timeouts: 0 }
      ])
    })
  )

  it.scoped("an incident lasts while callers go on waiting, though for less than a second", () =>
    Effect.gen(function* () {
      const { pool } = yield* fakePool({ maxSize: 1, waitTimeout: 1_000 })
      const request = pool.use(() => Effect.sleep(450))
      const crowd = yield* workers(3, request)
      yield* start(1, request)
      yield* watch(pool, 60, 500)
      yield* Effect.andThen(Fiber.interruptAll(crowd), watch(pool, 11, 1_000))
      expect((yield* pool.history).incidents).toMatchObject([{ startedAt: 0, endedAt: expect.closeTo(30_000, -3.5) }])
    })
  )

  it.scoped("a leak's incident lasts as long as the leak, though it has turned callers away", () =>
    Effect.gen(function* () {
      const { pool } = yield* fakePool({ maxSize: 1, leakTimeout: 1_000, waitTimeout: 500 })
      const leak = yield* hold(pool)
      yield* Effect.all([advance(2_000), start(2, borrowId(pool)), watch(pool, 6, 10_000)])
      expect((yield* pool.history).incidents).toMatchObject([{ verdict: "leak", timeouts: 2, endedAt: undefined }])
      yield* Effect.andThen(leak.release, watch(pool, 11, 1_000))
      expect((yield* pool.history).incidents).toMatchObject([{ endedAt: 62_000 }])
    })
  )

  it.scoped("an old leak's incident is kept when callers begin to wait for another cause", () =>
    Effect.gen(function* () {
      const { pool } = yield* fakePool({ maxSize: 4, leakTimeout: 3_000, waitTimeout: Infinity, closeTimeout: 0 })
      yield* Effect.all([hold(pool), advance(20_000)])
      yield* start(
        20,
        pool.use(() => Effect.sleep(900))
      )
      yield* watch(pool, 12, 500)
      expect((yield* pool.history).incidents).toMatchObject([
        { verdict: "leak", startedAt: 3_000, timeouts: 0 },
        { verdict: "held-long", startedAt: 20_000 }
      ])
    })
  )

  it.scoped("an old leak does not swallow a later incident, and costs few wake-ups", () =>
    Effect.gen(function* () {
      const clock = yield* Effect.clock
      let sleeps = 0
      const counting = Object.create(clock, { sleep: { value: (time) => (sleeps++, clock.sleep(time)) } })
      const { pool } = yield* Effect.withClock(
        fakePool({ maxSize: 2, maxWait: 0, heartbeatInterval: Infinity, maxLifetime: Infinity, closeTimeout: 0 }),
        counting
      )
      yield* Effect.all([hold(pool), advance("30 days")])
      expect(sleeps).toBeLessThan(60)
      yield* pool.use(() => Effect.flip(borrowId(pool)))
      yield* Effect.andThen(settle, advance(11_000))
      expect((yield* pool.history).incidents).toMatchObject([
        { verdict: "leak", refusals: 0, endedAt: 30 * 86_400_000 },
        { refusals: 1, startedAt: 30 * 86_400_000 }
      ])
    })
  )
})
