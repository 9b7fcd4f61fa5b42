import { BaseSequencer, type TestSpecification } from "vitest/node"

/** Files that take half a minute or more. If one of them started last, the run would end with one busy worker. */
const slow =
  /\/(examples\/\w+|http\/page|session\/(partitions|distance|faults|budget)|differential\/differential)\.test\.ts$/

export class SlowFirstSequencer extends BaseSequencer {
  override async sort(files: Array<TestSpecification>) {
    const rank = ({ moduleId }: TestSpecification) => (slow.test(moduleId) ? 0 : 1)
    return (await super.sort(files)).toSorted((a, b) => rank(a) - rank(b))
  }
}
