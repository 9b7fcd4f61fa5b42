import { describe, expect, it } from "vitest"
import { Loan } from "../../src/core/model.js"
import { PoolState } from "../../src/core/PoolState.js"

const defaults = {
  maxSize: 1,
  waitTimeout: 3_000,
  connectTimeout: 10_000,
  pingTimeout: 1_000,
  resetTimeout: 2_000,
  growsWithLatency: { ping: true, reset: true },
  idleTimeout: Infinity,
  maxLifetime: Infinity,
  maxUses: Infinity,
  validateAfter: 500,
  canPing: true
}

/** A state machine with `minSize` connections open at time 0, and the actions since they were last looked at. */
const start = (limits = {}, roundTrip = 0) => {
  const state = new PoolState({ ...defaults, ...limits, minSize: 0 })
  const taken = () => state.actions.splice(0)
  let now = 0
  state.resize(state.limits.maxSize, limits.minSize ?? state.limits.maxSize, 0)
  while (state.actions.length > 0) state.connected(state.actions.shift().slot, 0, roundTrip, 0)
  return {
    state,
    taken,
    did: () => taken().map(({ type, why, check }) => why ?? check ?? type),
    ask: (timeout = "usual") => {
      const loan = new Loan(timeout, {}, true, undefined)
      state.request(loan, now)
      return loan
    },
    /** Rings the alarm on time, up to `time`. */
    until: (time) => {
      while (state.due <= time) state.tick(Math.max(now, state.due))
      return (now = time)
    },
    stallUntil: (time) => state.tick((now = time))
  }
}

describe("a stall of the process", () => {
  it("is held against no waiter, ping or connect", () => {
    const { state, taken, did, ask, until, stallUntil } = start({ maxSize: 3, minSize: 1 })
    until(600)
    const loans = [ask(), ask(2_000)]
    const [ping, connect] = taken()
    stallUntil(20_000)
    expect(did()).not.toContain("overdue")
    state.checked(ping.slot, "ping", true, 20_001)
    state.connected(connect.slot, 0, 0, 20_002)
    expect(loans.map(({ phase }) => phase)).toEqual(["granted", "granted"])
  })

  it("does not put a deadline off for ever, however often it comes", () => {
    const { ask, stallUntil } = start()
    const [, waiter] = [ask(), ask()]
    for (let time = 300; time <= 4_500; time += 300) stallUntil(time)
    expect(waiter.phase).toBe("over")
  })

  it("gives nothing to a caller that comes after it", () => {
    const { state, ask, until } = start()
    const [, early] = [ask(), ask()]
    const late = new Loan("usual", {}, true, undefined)
    state.request(late, 10_000)
    until(12_999)
    expect([early.phase, late.phase]).toEqual(["over", "waiting"])
    until(13_000)
    expect(late.phase).toBe("over")
  })
})

describe("pings", () => {
  it("get longer when the server is far, unless the user has set their timeout", () => {
    for (const [ping, overdueAt] of [
      [true, 3_200],
      [false, 1_000]
    ]) {
      const { state, did, until } = start({ growsWithLatency: { ping } }, 1_100)
      state.heartbeat(0)
      expect([did(), (until(overdueAt - 1), did()), (until(overdueAt), did())]).toEqual([["ping"], [], ["overdue"]])
    }
  })

  it("that have all become slow cost one connection, not all", () => {
    const { state, taken, ask, until } = start({ maxSize: 10 })
    until(600)
    const waiter = ask()
    until(1_600)
    const [first, ...pings] = taken().filter(({ check }) => check)
    state.checked(first.slot, "ping", false, 1_600)
    for (const [index, { slot }] of pings.entries()) state.checked(slot, "ping", true, until(1_800 + 100 * index))
    expect([pings.length, waiter.phase, state.open]).toEqual([9, "granted", 9])
    expect(taken().filter(({ type }) => type === "overdue")).toEqual([])
  })

  it("are not put off by a reset, nor for long by a slow ping", () => {
    const { state, did, ask, until } = start({ maxSize: 10 })
    const holder = ask()
    state.release(holder, "reset", false, until(600))
    ask()
    expect([did(), (until(699), did()), (until(700), did())]).toEqual([["reset", "ping"], [], ["ping"]])
  })
})

describe("connects", () => {
  it("that hang are joined by another, and then fail without consequence", () => {
    const { state, taken, ask, until } = start({ maxSize: 10, minSize: 0 })
    const waiter = ask()
    const [hung] = taken()
    until(1_000)
    state.connected(taken()[0].slot, 0, 0, 1_010)
    expect([waiter.phase, (taken(), until(10_000), taken())]).toMatchObject([
      "granted",
      [{ type: "overdue", slot: hung.slot }]
    ])
    state.connectFailed(hung.slot, { cause: "late", permanent: false, at: 10_000 }, 0)
    expect(state.backoff.failure).toBeUndefined()
  })

  it("that fill the pool make way once, and the next gets all its time", () => {
    const { state, taken, did, ask, until } = start({ minSize: 0 })
    ask(Infinity)
    const [{ slot }] = taken()
    expect([(until(1_999), did()), (until(2_000), did())]).toEqual([[], ["close"]])
    state.vacate(slot, 2_000)
    expect([(until(11_999), did()), (until(12_000), did())]).toEqual([["connect"], ["overdue"]])
  })

  it("give their slot back even if their fiber ends without a word", () => {
    const { state, taken, ask, until } = start({ minSize: 0 })
    ask()
    state.vacate(taken()[0].slot, 0)
    until(100)
    expect([state.connecting, state.slots.size, taken().at(-1).type]).toEqual([1, 1, "connect"])
  })
})

describe("a granted connection that dies before it is claimed", () => {
  it("leaves its caller its position and its deadline", () => {
    const { state, ask, until } = start()
    const [holder, first, second] = [ask(), ask(), (until(1_000), ask())]
    state.release(holder, "keep", false, until(2_000))
    state.died(first.slot, 2_000)
    expect([...state.waiters]).toEqual([first, second])
    until(3_000)
    expect([first.phase, second.phase]).toEqual(["over", "waiting"])
  })
})

describe("a patient caller", () => {
  /** `count` callers come at once, and then `rate` a second. One is served every 10 ms until `stuckAt`. */
  const burst = ({ count, timeout = "patient", rate = 0, stuckAt = Infinity, moreAt = [] }) => {
    const { state, taken, ask, until } = start()
    let holder = ask()
    const loans = new Set(Array.from({ length: count }, () => ask(timeout)))
    const outcome = { served: 0, firstTimeout: undefined }
    for (let now = 10; loans.size > 0; now += 10) {
      until(now)
      for (let n = 0; n < rate / 100; n++) ask(timeout)
      if (moreAt.includes(now)) for (let n = 0; n < count; n++) loans.add(ask(timeout))
      if (now < stuckAt) state.release(holder, "keep", false, now)
      for (const { type, loan } of taken()) {
        if (type === "grant") state.claim((holder = loan))
        if (!loans.delete(loan)) continue
        if (type === "grant") outcome.served++
        else outcome.firstTimeout ??= now
      }
    }
    return outcome
  }

  it("waits while each job that is served comes back for more, and when a second burst joins the first", () => {
    expect(burst({ count: 1_000, rate: 100 })).toEqual({ served: 1_000, firstTimeout: undefined })
    for (const secondAt of [500, 2_500, 2_990, 5_000])
      expect(burst({ count: 1_000, moreAt: [secondAt] })).toEqual({ served: 2_000, firstTimeout: undefined })
  })

  it("waits through a run of bursts that come faster than they are served", () => {
    for (const [count, period, more] of [
      [250, 1_000, 3],
      [150, 500, 9],
      [60, 200, 30],
      [400, 2_500, 5]
    ]) {
      const moreAt = Array.from({ length: more }, (_, n) => (n + 1) * period)
      expect(burst({ count, moreAt })).toEqual({ served: count * (more + 1), firstTimeout: undefined })
    }
  })

  it("waits while the queue moves, up to a minute", () => {
    expect(burst({ count: 5_000 })).toEqual({ served: 5_000, firstTimeout: undefined })
    expect(burst({ count: 7_000 })).toEqual({ served: 5_999, firstTimeout: 60_000 })
  })

  it("gives up once the queue has grown for ten seconds", () => {
    for (const rate of [200, 1_000]) {
      const { firstTimeout } = burst({ count: 5_000, rate })
      expect([firstTimeout >= 10_000, firstTimeout < 12_000]).toEqual([true, true])
    }
  })

  it("does not when the pool is stuck, or the user has set the timeout", () => {
    for (const variant of [{ stuckAt: 0 }, { timeout: "usual" }, { timeout: 3_000 }])
      expect(burst({ count: 5_000, ...variant }).firstTimeout).toBe(3_000)
    expect(burst({ count: 5_000, stuckAt: 10_000 }).firstTimeout).toBeLessThanOrEqual(13_000)
  })
})
