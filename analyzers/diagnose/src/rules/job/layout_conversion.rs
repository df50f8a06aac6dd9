//! `layout_conversion`: cuDNN converts the tensors of each convolution to channels-last layout and back. Keep them in
//! that layout.
//!
//! ```diff
//! -model, images = model.to(device), images.to(device)
//! +model = model.to(device, memory_format=torch.channels_last)
//! +images = images.to(device, memory_format=torch.channels_last)
//! ```
//!
//! Some operators between the convolutions may not keep that layout, so the gain is a range.

use marey_graph::Error;
use marey_text::time;

use crate::look::{Found, Step, Steps};
use crate::rules::candidate::{Advice, Assumption, Candidate, JobRule};
use crate::rules::context::Context;

pub(super) const RULE: JobRule = JobRule { kind: "layout_conversion", takes_from: &[], detect };

const CONVERSIONS: [&str; 3] = ["nchwToNhwc", "nhwcToNchw", "batched_transpose"];

const ASSUMPTION: Assumption =
    Assumption { text: "most or all of the operators between the convolutions keep that layout", sure_share: 0.6 };
const ADVICE: Advice = Advice {
    text: "Keep the model and its inputs in channels-last layout.",
    example: "model = model.to(memory_format=torch.channels_last)\nimages = images.to(memory_format=torch.channels_last)",
};

fn detect(context: &Context) -> Result<Option<Candidate>, Error> {
    let Some(survey) = context.survey(Steps::WithOperators, look)? else { return Ok(None) };
    let claim = format!(
        "convolutions convert their layout in {}, for {} a step; without that",
        survey.count_of("kernel"),
        time(survey.time)
    );
    Ok(Some(Candidate::from_survey(survey, claim, ADVICE).assuming(ASSUMPTION)))
}

fn look(step: &Step, found: &mut Found) {
    for work in step.work_named(|name| CONVERSIONS.iter().any(|conversion| name.contains(conversion))) {
        found.count += 1;
        found.shorten(work, 0.0);
    }
}

#[cfg(test)]
mod tests {
    use expect_test::expect;
    use marey_sketch::script;

    use crate::testing::bottleneck;

    fn converting(host_milliseconds: f64) -> String {
        let job = script::record(6, |job| {
            job.operator("aten::conv2d", "cudnn::nchwToNhwcKernel", 5.0);
            job.operator("aten::conv2d", "xmma_fprop_tf32", 15.0);
            job.run(host_milliseconds);
            job.sync();
        });
        bottleneck("layout_conversion", job)
    }

    #[test]
    fn conversions_count_only_while_the_gpu_bounds_the_step() {
        let expected = expect![[r#"
            convolutions convert their layout in 1 kernel, for 5.0 ms a step; without that, the average step would go from 20 ms to between 15 ms and 17 ms
            at aten::conv2d, 5.0 ms
            - this assumes that most or all of the operators between the convolutions keep that layout
            try: Keep the model and its inputs in channels-last layout."#]];
        expected.assert_eq(&converting(0.0));
        assert_eq!(converting(30.0), "none");
    }
}
