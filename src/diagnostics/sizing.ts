import type { LoanReport, Sizing } from "./Diagnosis.js"
import type { LoadSummary } from "./RecentLoad.js"
import { formatMillis, plural } from "./words.js"

/** Adds the loans that are still out, which on a stuck pool are all that there is to measure. */
export const withOpenLoans = (load: LoadSummary, loans: ReadonlyArray<LoanReport>): LoadSummary => ({
  arrivalsPerSecond: load.arrivalsPerSecond,
  loans: load.loans + loans.length,
  holdMillis: loans.reduce((total, loan) => total + loan.heldMillis / (loan.sharedBy ?? 1), load.holdMillis),
  queryMillis: loans.reduce((total, loan) => total + (loan.queryMillis ?? 0) / (loan.sharedBy ?? 1), load.queryMillis)
})

export const adviseSize = (
  load: LoadSummary,
  pool: { readonly maxSize: number; readonly seesQueries: boolean; readonly ceiling: number | undefined }
): Sizing => {
  const { arrivalsPerSecond } = load
  const { ceiling, maxSize } = pool
  const mean = (total: number): number => total / Math.max(1, load.loans)
  const connectionsFor = (total: number): number => Math.ceil((arrivalsPerSecond * mean(total)) / 1_000)
  const needed = connectionsFor(load.holdMillis)
  const neededForQueries = pool.seesQueries ? connectionsFor(load.queryMillis) : undefined

  const advice = [
    `${Number(arrivalsPerSecond.toFixed(1))} borrows a second, each held for ${formatMillis(mean(load.holdMillis))}, ` +
      `need ${plural(needed, "connection")}; maxSize is ${maxSize}.`
  ]
  if (neededForQueries !== undefined && neededForQueries < needed) {
    advice.push(`Held only while their queries run, they would need ${neededForQueries}.`)
  } else if (needed > maxSize) {
    advice.push(`Holds of ${formatMillis((maxSize * 1_000) / arrivalsPerSecond)} or less would fit.`)
  }
  if (ceiling !== undefined) {
    advice.push(`The database works best with at most ${ceiling} busy connections, over all instances.`)
  }
  const meanHoldMillis = mean(load.holdMillis)
  return { arrivalsPerSecond, meanHoldMillis, needed, neededForQueries, ceiling, advice: advice.join(" ") }
}
