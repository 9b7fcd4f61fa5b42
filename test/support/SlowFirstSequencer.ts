import { BaseSequencer, type TestSpecification } from "vitest/node"

/** Files that take half a minute or more. If one of them started last, the run would end with one busy worker. */
const slowestFirst = [
  "examples/docs",
  "examples/examples",
  "session/faults",
  "http/page",
  "session/partitions",
  "differential/differential",
  "session/budget",
  "session/diagnosis",
  "sql/admission",
  "promise/Pool",
  "differential/peers",
  "session/distance"
]

const rank = ({ moduleId }: TestSpecification) => {
  const index = slowestFirst.findIndex((name) => moduleId.endsWith(`/${name}.test.ts`))
  return index < 0 ? slowestFirst.length : index
}

export class SlowFirstSequencer extends BaseSequencer {
  override async sort(files: Array<TestSpecification>) {
    return (await super.sort(files)).toSorted((a, b) => rank(a) - rank(b))
  }
}
