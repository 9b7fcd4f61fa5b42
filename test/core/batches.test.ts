import { describe, expect, it } from "vitest"
import { chooseBatch } from "../../src/batch/chooseBatch.js"
import { Loan } from "../../src/core/model.js"
import { QueryStats } from "../../src/batch/QueryStats.js"
import { PoolState } from "../../src/core/PoolState.js"

const timed = (millis) => {
  const queryStats = new QueryStats()
  queryStats.ranAlone(millis)
  return queryStats
}

describe("a query's stats", () => {
  it("let it be batched only once it has been quick", () => {
    expect([new QueryStats(), timed(6), timed(2)].map((queryStats) => queryStats.estimatedMillis(0))).toEqual([
      Infinity,
      Infinity,
      2
    ])
  })

  it("keep it alone while a run is late, and afterwards the longer the later that was", () => {
    for (const [millis, rest] of [
      [30, 225],
      [1_000, 250_000],
      [60_000, 600_625]
    ]) {
      const queryStats = timed(1)
      queryStats.becameLate()
      expect(queryStats.estimatedMillis(1e9)).toBe(Infinity)
      queryStats.endedLate(millis, 0)
      expect([queryStats.estimatedMillis(rest - 1), queryStats.estimatedMillis(rest)]).toEqual([Infinity, 1])
    }
  })

  it("halve the batches after each late one, and forgive that as reads come back in time", () => {
    const queryStats = timed(0)
    const afterLateBatch = (reads) => {
      for (let read = 0; read < reads; read++) queryStats.wasInLateBatch(reads)
      expect(queryStats.estimatedMillis(0)).toBe(Infinity)
      queryStats.ranAlone(0)
      return Math.floor(10 / queryStats.estimatedMillis(0))
    }
    expect([16, 8, 4, 2].map(afterLateBatch)).toEqual([8, 4, 2, 0])
    for (let read = 0; read < 3_000; read++) queryStats.ranAlone(0)
    expect(10 / queryStats.estimatedMillis(0)).toBeGreaterThan(16)
  })
})

/** A full pool, with one waiter for each estimate, one of whose connections then comes free. */
const queued = (maxSize, estimates, limits) => {
  const times = { waitTimeout: 100, idleTimeout: Infinity, maxLifetime: Infinity, validateAfter: Infinity }
  const tasks = { connectTimeout: 1e4, pingTimeout: 1e4, resetTimeout: 1e4, growsWithLatency: {} }
  const state = new PoolState({ maxSize, minSize: 0, maxUses: Infinity, ...times, ...tasks, ...limits })
  const ask = (estimatedMillis, index) => {
    const loan = Object.assign(new Loan(["usual", "patient", 100][index % 3], {}, true, undefined), {
      estimatedMillis,
      index
    })
    state.request(loan, 0)
    return loan
  }
  const holders = Array.from({ length: maxSize }, ask)
  for (const slot of state.slots) state.connected(slot, 0, 0, 0)
  const loans = estimates.map(ask)
  state.release(holders[0], "keep", false, 0)
  const callers = chooseBatch(state, loans[0], ({ estimatedMillis }) => estimatedMillis)
  return { state, loans, callers, chosen: callers.map(({ index }) => index) }
}

describe("the callers of a batch", () => {
  it("are those that came first, and fit its time", () => {
    expect(queued(1, [4, 4, 1, 4, 0]).chosen).toEqual([0, 1, 2])
    expect(queued(1, [Infinity, 0, 0]).chosen).toEqual([0])
  })

  it("pass no more callers than there are other connections", () => {
    const estimates = [0, Infinity, 0, Infinity, 0, Infinity, ...Array(30).fill(0)]
    expect([1, 2, 3].map((maxSize) => queued(maxSize, estimates).chosen)).toEqual([[0], [0, 2], [0, 2, 4]])
  })

  it("are an even part of the callers, within bounds", () => {
    const count = (...args) => queued(...args).callers.length
    expect([count(10, Array(90).fill(0)), count(1, Array(500).fill(0))]).toEqual([10, 64])
    expect(count(1, Array(9).fill(0), { maxUses: 4 })).toBe(3)
  })

  it("return to their positions, with the patience that they had left", () => {
    const { state, loans, callers } = queued(1, [0, 0, 0, Infinity])
    const batch = new Loan("usual", {}, false, undefined)
    state.startBatch(batch, callers)
    expect([state.lent, state.lanes.unnamed.batched, state.waiters.size]).toEqual([1, 3, 1])
    state.release(callers[0], "keep", false, 30)
    state.requeue(callers.slice(1), 30, 30)
    state.tick(100)
    expect(loans.map(({ phase }) => phase)).toEqual(["over", "waiting", "waiting", "over"])
    state.release(batch, "keep", false, 100)
    expect([loans[1].phase, state.lanes.unnamed.batched]).toEqual(["granted", 0])
  })

  it("count for as many in the wait that a newcomer is told to expect", () => {
    const { state, callers } = queued(1, Array(10).fill(0))
    const batch = new Loan("usual", {}, false, undefined)
    state.startBatch(batch, callers)
    state.release(batch, "keep", false, 11)
    // Two loans have served eleven callers in 11 ms.
    expect(state.lanes.unnamed.shedding.expectedWait(100, 1)).toBeCloseTo(100)
  })
})
