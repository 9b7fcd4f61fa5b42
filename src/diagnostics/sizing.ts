import type { Sizing, Verdict } from "./Diagnosis.js"
import { type Evidence, isSuspect, type Times } from "./judge.js"
import { formatMillis, plural } from "./words.js"

export const adviseSize = (evidence: Evidence, verdict: Verdict): Sizing => {
  const { load, ceiling, maxSize, loans } = evidence
  const { arrivalsPerSecond } = load
  // On a stuck pool, the loans that have not ended are all there is to measure. On a busy one they would skew the mean.
  const open = loans.filter((loan) => !loan.isKept)
  const others: ReadonlyArray<Times & { sharedBy?: number }> =
    verdict === "undersized" ? [] : [...open, ...evidence.ended]
  const mean = (short: number, field: "heldMillis" | "queryMillis"): number =>
    others.reduce((sum, loan) => sum + (loan[field] ?? 0) / (loan.sharedBy ?? 1), short) /
    Math.max(1, load.loans + others.length)
  const meanHoldMillis = mean(load.holdMillis, "heldMillis")
  const connectionsFor = (millis: number): number => Math.ceil((arrivalsPerSecond * millis) / 1_000)
  const needed = connectionsFor(meanHoldMillis)
  const neededForQueries = evidence.seesQueries ? connectionsFor(mean(load.queryMillis, "queryMillis")) : undefined

  const rate = `${Number(arrivalsPerSecond.toFixed(1))} borrows a second`
  const besides = open.length < loans.length ? `, beside ${loans.length - open.length} kept for long` : ""
  const need = `${rate}, each held for ${formatMillis(meanHoldMillis)}, need ${plural(needed, "connection")}${besides}`
  const advice = (): string => {
    const reserved = evidence.lanes?.all.reduce((sum, { held, reserve }) => sum + Math.max(0, reserve - held), 0)
    if (verdict !== "healthy" && evidence.capped) return `${rate}; that lane's max is ${evidence.capped.max}.`
    if (verdict === "undersized" && reserved) return `${need}; maxSize is ${maxSize}, less ${reserved} in reserve.`
    if (verdict === "healthy" && needed <= maxSize) return `${need}; maxSize is ${maxSize}.`
    if (verdict === "undersized" && !loans.some(isSuspect)) {
      const limit =
        ceiling === undefined
          ? ""
          : ` The database works best with at most ${ceiling} busy connections, over all instances.`
      if (needed <= maxSize) return `${rate} come in bursts of more than maxSize, which is ${maxSize}.${limit}`
      const fitting = formatMillis((maxSize * 1_000) / arrivalsPerSecond)
      return `${need}; maxSize is ${maxSize}. Holds of ${fitting} or less would fit.${limit}`
    }
    if (verdict === "held-idle" && neededForQueries! <= maxSize) {
      return `${rate} would fit in ${plural(Math.max(1, neededForQueries!), "connection")}, held only while their queries run; maxSize is ${maxSize}.`
    }
    return `${rate}; maxSize is ${maxSize}.${/^(healthy|full|undersized)$/.test(verdict) ? "" : " A bigger pool is not the cure."}`
  }
  return { arrivalsPerSecond, meanHoldMillis, needed, neededForQueries, ceiling, advice: advice() }
}
