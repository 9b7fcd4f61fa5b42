import type { Loan } from "../core/model.js"
import { PACKET_MILLIS } from "./QueryStats.js"
import type { PoolState } from "../core/PoolState.js"

const MOST_RIDERS = 64

/** Who travels on the connection that `first` has been granted, in order of arrival. `Infinity` is the fare of none. */
export const chooseBatch = <T extends Loan>(
  state: PoolState<T>,
  first: T,
  estimateOf: (loan: T) => number
): Array<T> => {
  const { waiters, open, limits } = state
  const riders = [first]
  let room = PACKET_MILLIS - estimateOf(first)
  if (room < 0) return riders
  // An even share of all callers, so that the work is spread over the server's cores.
  const share = Math.ceil((waiters.size + state.riding + state.lent) / open)
  const batchedReads = Math.min(share, MOST_RIDERS, limits.maxUses - first.slot!.uses + 1)
  // With a connection each, that many earlier callers could still be running when a read is. So it may pass that many.
  let mayPass = open - 1
  waiters.visit((loan) => {
    if (riders.length >= batchedReads) return false
    const estimatedMillis = estimateOf(loan)
    if (estimatedMillis > room) return mayPass-- > 0
    room -= estimatedMillis
    riders.push(loan)
    return true
  })
  return riders
}
