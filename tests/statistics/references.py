"""The figures of five stage-2 reports that an earlier harness made. Our arithmetic must reproduce them."""

from dataclasses import dataclass

from stagebench.statistics import Rule


@dataclass(frozen=True)
class Reference:
    baseline: list
    idea: list
    confirmed: bool
    p_value: float
    flips: int  # of the 256, those at least as extreme as the observed
    wins: int
    mde: float | None
    mde_rel_pct: float | None
    verdict: str
    headline: tuple  # worked, system_verdict, practical_verdict, mechanism_ok


REFERENCES = {
    "gain_sparse": Reference(
        baseline=[0.23615866899490356, 0.18743106722831726, 0.17751933634281158, 0.19342955946922302,
                  0.20024268329143524, 0.20917430520057678, 0.24740388989448547, 0.19548946619033813],
        idea=[0.17195841670036316, 0.1316526234149933, 0.12245547771453857, 0.15120451152324677,
              0.135431170463562, 0.12997840344905853, 0.176153764128685, 0.15616123378276825],
        confirmed=True, p_value=0.0081, flips=2, wins=8,
        mde=None, mde_rel_pct=None,
        verdict="idea better (significant)", headline=(True, "worked", "helps", 1),
    ),
    "response_bottleneck": Reference(
        baseline=[0.34020674228668213, 0.267076700925827, 0.2600124776363373, 0.31155332922935486,
                  0.3084578514099121, 0.3220774829387665, 0.36002540588378906, 0.28374984860420227],
        idea=[1.2080531120300293, 0.9245380759239197, 1.118348479270935, 1.0414921045303345,
              1.1348344087600708, 1.1197314262390137, 1.1946824789047241, 0.993066668510437],
        confirmed=True, p_value=0.0081, flips=2, wins=0,
        mde=0.06446300514098574, mde_rel_pct=21.022031913010643,
        verdict="idea worse (significant)", headline=(False, "failed", "harms", 0),
    ),
    "partitioned_trunk": Reference(
        baseline=[0.3507640063762665, 0.3547458350658417, 0.3831292986869812, 0.3947278559207916,
                  0.43335363268852234, 0.38597869873046875, 0.43800339102745056, 0.3630155324935913],
        idea=[0.39564016461372375, 0.43557506799697876, 0.39274677634239197, 0.3693575859069824,
              0.4083901047706604, 0.39621248841285706, 0.38226383924484253, 0.4041779637336731],
        confirmed=False, p_value=0.54355, flips=140, wins=3,
        mde=0.037393353165640304, mde_rel_pct=9.638337024622361,
        verdict="no significant win", headline=(False, "failed", "inconclusive", 0),
    ),
    "lyapunov_guard": Reference(
        baseline=[4.058532795170322e-05, 5.9273366787238047e-05, 4.1370050894329324e-05,
                  3.593582005123608e-05, 3.42507082677912e-05, 3.743398701772094e-05,
                  4.52842541562859e-05, 5.645878627547063e-05],
        idea=[5.2862775191897526e-05, 5.086131568532437e-05, 4.221191557007842e-05, 8.595507097197697e-05,
              3.3954747777897865e-05, 3.525929059833288e-05, 5.4426076530944556e-05, 6.698595097986981e-05],
        confirmed=False, p_value=0.1569, flips=40, wins=3,
        mde=1.5079593057768236e-05, mde_rel_pct=34.40941058311984,
        verdict="no significant win", headline=(False, "failed", "inconclusive", 0),
    ),
    "joint_missingness": Reference(
        baseline=[0.25932323932647705, 0.32002052664756775, 0.2647111713886261, 0.27379462122917175,
                  0.334913432598114, 0.27944448590278625, 0.39740344882011414, 0.32050931453704834],
        idea=[0.2529575228691101, 0.3246569037437439, 0.25593283772468567, 0.2860279083251953,
              0.3488270044326782, 0.29746517539024353, 0.3761008381843567, 0.3177599310874939],
        confirmed=True, p_value=0.79055, flips=202, wins=4,
        mde=0.01120430419306732, mde_rel_pct=3.658368763488904,
        verdict="no measurable effect", headline=(False, "partial", "no_effect", 1),
    ),
}  # fmt: skip
STAGE2 = Rule(margin=0.05, p_method="stage2", reference=True)
