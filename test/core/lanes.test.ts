// Whole timelines of the state machine alone, on which a minute of load takes milliseconds.
import { describe, expect, it } from "vitest"
import { Loan } from "../../src/core/model.js"
import { PoolState } from "../../src/core/PoolState.js"
import { readSettings } from "../../src/options/settings.js"

const simulate = (options) => {
  const settings = readSettings({ maxLifetime: Infinity, ...options })
  const state = new PoolState({ ...settings, minSize: 0, canPing: false })
  const planned = new Map()
  const later = (millis, act) => {
    if (!planned.has(sim.now + millis)) planned.set(sim.now + millis, [])
    planned.get(sim.now + millis).push(act)
  }
  const end = (loan, kind) => {
    sim.outcomes.push({ kind, lane: loan.laneName, at: sim.now, waited: loan.waited, hold: loan.hold })
    loan.again?.()
  }
  const begin = (loan) => {
    state.claim(loan)
    loan.waited = sim.now - loan.askedAt
    later(loan.hold, () => loan.phase === "lent" && (state.release(loan, "keep", false, sim.now), end(loan, "served")))
  }
  const flush = () => {
    for (let action; (action = state.actions.shift());) {
      const { type, slot, loan, why } = action
      if (type === "connect") state.connected(slot, 0, 0, sim.now)
      if (type === "grant") begin(loan)
      if (type === "reject") later(1, () => end(loan, why))
    }
  }
  const sim = {
    state,
    now: 0,
    outcomes: [],
    call: (lane, hold, { patience, timeout = "usual", again } = {}) => {
      const loan = Object.assign(new Loan(timeout, {}, true, undefined, lane), { hold, again, askedAt: sim.now })
      if (state.request(loan, sim.now)) begin(loan)
      const giveUp = () => loan.phase !== "over" && (state.release(loan, "keep", true, sim.now), end(loan, "gave up"))
      if (patience) later(patience, giveUp)
      flush()
      return loan
    },
    workers: (count, lane, hold) => {
      const loop = () => sim.call(lane, hold, { again: loop })
      for (let n = 0; n < count; n++) loop()
    },
    run: (millis, eachMilli = () => {}) => {
      for (const until = sim.now + millis; sim.now < until;) {
        eachMilli(sim.now++)
        for (const act of planned.get(sim.now) ?? []) {
          act()
          flush()
        }
        planned.delete(sim.now)
        if (state.due <= sim.now) state.tick(sim.now)
        flush()
      }
    },
    of: (lane, kind, from = 0) =>
      sim.outcomes.filter((it) => (lane ?? it.lane) === it.lane && it.kind === kind && it.at >= from),
    failures: (lane) => sim.outcomes.filter((it) => it.lane === lane && it.kind !== "served"),
    heldMillis: (lane, from) => sim.of(lane, "served", from).reduce((sum, { hold }) => sum + hold, 0)
  }
  state.resize(settings.maxSize, settings.maxSize, 0)
  flush()
  return sim
}

describe("waiting lanes", () => {
  for (const [maxSize, holds] of [
    [1, [10, 200]],
    [2, [5, 50, 300]],
    [3, [10, 500]],
    [10, [2, 700]],
    [10, [3, 30, 300]],
    [4, [1, 5, 10, 20, 40, 80, 160]]
  ]) {
    it(`hold ${String(maxSize)} connections for equal times, with loans of ${holds.join(", ")} ms`, () => {
      const sim = simulate({ maxSize, waitTimeout: Infinity })
      holds.forEach((hold, lane) => sim.workers(12 + 20 * lane, `lane ${lane}`, hold))
      sim.run(40_000)
      for (const lane of holds.keys())
        expect(sim.heldMillis(`lane ${lane}`) / ((40_000 * maxSize) / holds.length)).toBeCloseTo(1, 0.7)
    })
  }

  it("are not punished for having used what nobody else wanted, nor rewarded for having used little", () => {
    const sim = simulate({ maxSize: 3, waitTimeout: Infinity })
    sim.workers(20, "early", 10)
    sim.workers(1, "light", 10)
    sim.run(30_000)
    for (const lane of ["light", "a", "b", "c", "d"]) sim.workers(20, lane, 10)
    sim.run(1_000)
    for (const lane of ["early", "light", "a"]) expect(sim.heldMillis(lane, 30_000) / 500).toBeCloseTo(1, 0.5)
  })

  it("do not starve behind an endless run of new lanes, even with a loan that never ends", () => {
    const sim = simulate({ maxSize: 4 })
    sim.call("listens", Infinity)
    sim.workers(2, "old", 50)
    sim.workers(2, "listens", 5)
    let tenants = 0
    const newcomer = () => sim.call(`tenant ${tenants++}`, 10, { again: newcomer })
    for (let n = 0; n < 30; n++) newcomer()
    sim.run(20_000)
    for (const lane of ["old", "listens"]) {
      expect(sim.failures(lane)).toEqual([])
      expect(sim.of(lane, "served", 10_000).length).toBeGreaterThan(10)
    }
  })

  for (const [maxSize, tenants] of [
    [2, 1],
    [10, 12]
  ])
    it(`are served beside their own lasting loan, on ${maxSize} connections with ${tenants} busy tenants`, () => {
      const sim = simulate({ maxSize })
      sim.call("", Infinity)
      for (let n = 0; n < tenants; n++) sim.workers(3, `tenant ${n}`, 20)
      sim.run(20_000, (now) => now % 100 || sim.call("", 20))
      expect([sim.failures(""), sim.of("", "served").length > 190]).toEqual([[], true])
    })

  it("take no memory once they are idle", () => {
    const sim = simulate({ waitTimeout: Infinity, maxWait: 20_000 })
    for (let n = 0; n < 10_000; n++) sim.call(`tenant ${n}`, 1)
    expect(sim.state.lanes.named.size).toBe(10_000)
    sim.run(1_001)
    const order = sim.outcomes.map(({ lane }) => Number(lane.split(" ")[1]))
    expect(order).toEqual([...Array(10_000).keys()])
    expect(
      JSON.stringify(sim.state.lanes, (_, it) => (it instanceof Set || it instanceof Map ? [...it] : it))
    ).not.toContain("tenant")
  })
})

describe("an overload", () => {
  for (const lanes of [undefined, { web: { reserve: 2 } }, { reports: { max: 4 } }]) {
    it(`refuses the lane that causes it, and spares a light one and a burst of jobs, with lanes ${JSON.stringify(lanes)}`, () => {
      const sim = simulate({ lanes })
      sim.run(12_000, (now) => {
        for (let n = 0; n < 5; n++) sim.call("reports", 20, { patience: 1_000 })
        if (now % 10 === 0) sim.call("web", 5, { patience: 1_000 })
        if (now === 6_000) for (let n = 0; n < 600; n++) sim.call("jobs", 10)
      })
      expect([sim.failures("web"), sim.failures("jobs")]).toEqual([[], []])
      expect(Math.max(...sim.of("web", "served").map(({ waited }) => waited))).toBeLessThanOrEqual(lanes?.web ? 0 : 20)
      expect(sim.of("reports", "shed", 10_000).length).toBeGreaterThan(8_000)
      expect(sim.heldMillis("reports", 10_000) / 2_000).toBeGreaterThan(lanes?.reports ? 3.2 : 6.4)
    })
  }

  for (const lanes of [undefined, { noisy: { max: 1 } }])
    it(`of an impatient lane gets no crowd of patient ones refused, with lanes ${JSON.stringify(lanes)}`, () => {
      const sim = simulate({ maxSize: 4, lanes })
      sim.run(15_000, (now) => {
        if (now % 5 === 0) sim.call("noisy", 50, { patience: 300 })
        if (now % 1_000 === 0) for (let n = 0; n < 30; n++) sim.call(`tenant ${n}`, 50)
      })
      expect(sim.of("noisy", "shed").length).toBeGreaterThan(1_000)
      expect(sim.outcomes.filter(({ lane, kind }) => lane !== "noisy" && kind !== "served")).toEqual([])
    })

  for (const count of [5, 30, 100, 300, 2_000, Infinity]) {
    it(`that is spread over ${count} lanes still has most of the capacity served`, () => {
      const sim = simulate()
      let calls = 0
      sim.run(14_000, () => {
        for (let n = 0; n < 3; n++) sim.call(`tenant ${calls++ % count}`, 20, { patience: 1_000 })
      })
      expect(sim.of(undefined, "served", 8_000).length / 6).toBeGreaterThan(400)
    })
  }
})

describe("patient callers", () => {
  it("time out in a lane that is stuck, while those of a lane that moves wait on", () => {
    const sim = simulate({ maxSize: 2, lanes: { stuck: { max: 1 } } })
    sim.call("stuck", Infinity)
    for (let n = 0; n < 1_000; n++) sim.call("jobs", 10, { timeout: "patient" })
    sim.call("stuck", 1, { timeout: "patient" })
    sim.run(11_000)
    expect(sim.of("jobs", "served")).toHaveLength(1_000)
    expect(sim.failures("stuck")).toMatchObject([{ kind: "timeout", at: expect.closeTo(3_000, -2.8) }])
  })

  it("are all served in a burst in which each has a lane of its own", () => {
    const sim = simulate({ maxSize: 2 })
    for (let n = 0; n < 1_600; n++) sim.call(`job ${n}`, 10, { timeout: "patient" })
    sim.run(8_100)
    expect(sim.of(undefined, "served")).toHaveLength(1_600)
  })
})
